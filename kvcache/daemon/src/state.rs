//! What the daemon's tasks share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvcache_core::{ByteSize, Cache, ClientId, Namespace};
use kvcache_transfer::Segment;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone, Debug, Default)]
pub(crate) struct ClientInfo {
    pub pid: u32,
    /// Empty until the client has attached.
    pub name: String,
    pub namespace: Option<Namespace>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub dram: ByteSize,
    pub pool_epoch: u64,
    /// Held only to decide, never across I/O or a copy.
    pub cache: Mutex<Cache>,
    pub segments: watch::Sender<Vec<Arc<Segment>>>,
    pub clients: DashMap<ClientId, ClientInfo>,
    started: Instant,
}

impl State {
    pub fn new(dram: ByteSize) -> Self {
        Self {
            dram,
            pool_epoch: rand::random(),
            cache: Mutex::default(),
            segments: watch::Sender::default(),
            clients: DashMap::new(),
            started: Instant::now(),
        }
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }
}
