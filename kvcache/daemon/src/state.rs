//! What the daemon's tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvcache_core::{ByteSize, Cache, ClientId, GpuId, LeaseId, Namespace, Policy};
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::figures::Figures;
use crate::hbm::GpuPool;
use crate::journal::Journal;
use crate::pool::Pool;
use crate::recorder::Recorder;
use crate::tiers::Tiers;

#[derive(Debug, Default)]
pub(crate) struct ClientInfo {
    pub pid: u32,
    /// Empty until the client has attached.
    pub name: String,
    pub namespace: Option<Namespace>,
    /// Set when it has asked for a GPU's segments.
    pub gpu: Option<GpuId>,
    pub drops_segments: bool,
    pub sent: Sent,
    pub socket: Option<Arc<UnixStream>>,
    /// For each: "load" or "store", and when it was given.
    pub leases: HashMap<LeaseId, (&'static str, Instant)>,
}

/// How many of each kind of message a client's pool socket has carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    pub dram: usize,
    pub hbm: usize,
    pub retired: usize,
}

#[derive(Debug)]
pub(crate) struct State {
    pub pool_epoch: u64,
    /// Held only to decide, never across I/O.
    pub cache: Mutex<Cache>,
    pub pool: watch::Sender<Pool>,
    /// Held while segments are added or retired, or handed over.
    pub reshaping: Arc<tokio::sync::Mutex<()>>,
    /// In the cache's order.
    pub gpus: Vec<GpuPool>,
    pub tiers: Tiers,
    pub clients: DashMap<ClientId, ClientInfo>,
    pub recorder: Option<Recorder>,
    pub journal: Mutex<Option<Journal>>,
    pub figures: Mutex<Figures>,
    started: Instant,
}

impl State {
    pub fn new(
        pool: Pool,
        gpus: Vec<GpuPool>,
        tiers: Tiers,
        policy: Policy,
        recorder: Option<Recorder>,
    ) -> Self {
        let mut cache = Cache::with_estimates(policy);
        for gpu in &gpus {
            let sizes: Vec<_> = gpu.segments.iter().map(|s| s.usable_bytes() as u32).collect();
            cache.add_gpu(&sizes);
        }
        if !tiers.is_empty() {
            cache.take_completed();
        }
        let reads = tiers.each().map(|tier| format!("{}_read", tier.name()));
        let steps = ["lookup", "load", "store"].map(String::from).into_iter().chain(reads);
        Self {
            pool_epoch: rand::random(),
            cache: Mutex::new(cache),
            pool: watch::Sender::new(pool),
            reshaping: Arc::default(),
            gpus,
            figures: Figures::with_steps(steps).into(),
            tiers,
            clients: DashMap::new(),
            recorder,
            journal: Mutex::default(),
            started: Instant::now(),
        }
    }

    /// The size that the DRAM pool has, or is on its way to.
    pub fn dram(&self) -> ByteSize {
        self.pool.borrow().capacity
    }

    pub fn gpu(&self, uuid: &str) -> Option<GpuId> {
        self.gpus.iter().position(|gpu| gpu.uuid == uuid)
    }

    /// For a client that does not say.
    pub fn usual_block_tokens(&self) -> Option<u32> {
        self.clients.iter().find_map(|client| Some(client.namespace.as_ref()?.block_tokens))
    }

    /// Those that have blocks in DRAM or on the disk, or an engine.
    pub fn namespaces(&self) -> Vec<Namespace> {
        let mut held = self.cache.lock().usage().namespaces;
        held.extend(self.tiers.open_disk().into_iter().flat_map(|disk| disk.usage().namespaces));
        let attached = self.clients.iter().filter_map(|client| client.namespace.clone());
        // An engine's name for one comes first, since the disk may have an older one.
        let mut all: Vec<_> = attached.chain(held.into_iter().map(|held| held.namespace)).collect();
        all.sort_by_key(|namespace| namespace.digest);
        all.dedup_by_key(|namespace| namespace.digest);
        all
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }
}
