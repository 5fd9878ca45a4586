//! What the daemon's tasks share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvcache_core::{ByteSize, Cache, ClientId, GpuId, Namespace, Policy};
use kvcache_transfer::Segment;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};

use crate::hbm::GpuPool;
use crate::recorder::Recorder;

#[derive(Clone, Debug, Default)]
pub(crate) struct ClientInfo {
    pub pid: u32,
    /// Empty until the client has attached.
    pub name: String,
    pub namespace: Option<Namespace>,
    /// Set when it has asked for a GPU's segments.
    pub gpu: Arc<SetOnce<GpuId>>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub dram: ByteSize,
    pub pool_epoch: u64,
    /// Held only to decide, never across I/O or a copy.
    pub cache: Mutex<Cache>,
    pub segments: watch::Sender<Vec<Arc<Segment>>>,
    /// In the cache's order.
    pub gpus: Vec<GpuPool>,
    pub clients: DashMap<ClientId, ClientInfo>,
    pub recorder: Option<Recorder>,
    started: Instant,
}

impl State {
    pub fn new(
        dram: ByteSize,
        gpus: Vec<GpuPool>,
        policy: Policy,
        recorder: Option<Recorder>,
    ) -> Self {
        let mut cache = Cache::with_estimates(policy);
        for gpu in &gpus {
            let sizes: Vec<_> = gpu.segments.iter().map(|s| s.usable_bytes() as u32).collect();
            cache.add_gpu(&sizes);
        }
        Self {
            dram,
            pool_epoch: rand::random(),
            cache: Mutex::new(cache),
            gpus,
            segments: watch::Sender::default(),
            clients: DashMap::new(),
            recorder,
            started: Instant::now(),
        }
    }

    pub fn gpu(&self, uuid: &str) -> Option<GpuId> {
        self.gpus.iter().position(|gpu| gpu.uuid == uuid)
    }

    /// For a client that does not say.
    pub fn usual_block_tokens(&self) -> Option<u32> {
        self.clients.iter().find_map(|client| Some(client.namespace.as_ref()?.block_tokens))
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }
}
