//! Runs one rank's loads and stores.
//!
//! Each job has exactly one outcome, reported once nothing touches its pages any more. Loads and
//! stores have a lane each, so neither waits for the other.

use std::io;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use kvcache_transfer::gpu::{GpuEngine, Paths, PinCost};
use kvcache_transfer::{CopyEngine, Direction, HostEngine, Layout};

use crate::gpu_pool::Gpu;
use crate::lane::{Lane, Task};
use crate::pool::PoolUse;
use crate::{Client, Error, Identity, Job, Outcome, Part};

const QUEUED_JOBS_MAX: usize = 1 << 14;

#[derive(Debug)]
pub struct Worker {
    client: Arc<Client>,
    gpu: Option<Arc<Gpu>>,
    whole: Arc<Part>,
    patience: Arc<OnceLock<Duration>>,
    loads: Sender<Task>,
    stores: Sender<Task>,
    report: Sender<Outcome>,
    outcomes: Receiver<Outcome>,
}

impl Worker {
    /// For pages in host memory. `threads` copy in each direction. `shard` is this rank's place in
    /// a block.
    pub fn new(
        socket: &Path,
        name: String,
        layout: Arc<Layout>,
        shard: u32,
        threads: NonZeroUsize,
    ) -> io::Result<Self> {
        let engine = || HostEngine::new(threads);
        Self::start(socket, name, (layout, shard), [engine()?, engine()?], None)
    }

    /// For pages on the GPU of `paths`. Each direction gets a stream.
    pub fn on_gpu(
        socket: &Path,
        name: String,
        layout: Arc<Layout>,
        shard: u32,
        paths: Paths,
    ) -> io::Result<Self> {
        let engine = || GpuEngine::new(&paths).map_err(io::Error::other);
        let engines = [engine()?, engine()?];
        Self::start(socket, name, (layout, shard), engines, Some(Gpu::new(paths)?.into()))
    }

    fn start(
        socket: &Path,
        name: String,
        (layout, shard): (Arc<Layout>, u32),
        [for_loads, for_stores]: [impl CopyEngine + 'static; 2],
        gpu: Option<Arc<Gpu>>,
    ) -> io::Result<Self> {
        let usage = gpu.clone().map_or(PoolUse::Host, PoolUse::Gpu);
        let identity = Identity { name, ..Identity::default() };
        let client = Arc::new(Client::start(socket, identity, usage)?);
        // Bounded by the jobs submitted, each of which ends in one outcome.
        let (report, outcomes) = crossbeam_channel::unbounded();
        let patience = Arc::default();
        let start_lane = |name: &str, engine: Box<dyn CopyEngine>| -> io::Result<Sender<Task>> {
            let (queue, jobs) = crossbeam_channel::bounded(QUEUED_JOBS_MAX);
            let (client, patience) = (Arc::clone(&client), Arc::clone(&patience));
            let mut lane = Lane { client, engine, patience, report: report.clone() };
            std::thread::Builder::new().name(name.into()).spawn(move || lane.run(&jobs))?;
            Ok(queue)
        };
        let loads = start_lane("kvcache-load", Box::new(for_loads))?;
        let stores = start_lane("kvcache-store", Box::new(for_stores))?;
        let whole = Part { shard, groups: vec![Some(layout)], is_sparse: false }.into();
        Ok(Self { client, gpu, whole, patience, loads, stores, report, outcomes })
    }

    /// Fails a job whose call the daemon has not answered in about this time, and later ones at once
    /// until it does. No copy is ever cut short. Only the first call has an effect.
    pub fn set_patience(&self, patience: Duration) {
        let _ = self.patience.set(patience);
    }

    /// Maps the HBM tier on this thread, if a daemon answers within `patience`. Otherwise that is
    /// done when a job first needs it.
    pub fn prepare_gpu(&self, patience: Duration) {
        if let Ok(session) = self.client.attached(patience).and_then(|()| self.client.session()) {
            session.pool.prepare_for_gpu();
        }
    }

    /// Says that the engine has captured its graphs, so that other threads may call the driver.
    pub fn begin_serving(&self) {
        if let Some(gpu) = &self.gpu {
            let _ = gpu.serving.set(());
        }
    }

    /// What has become slower than it should be, and how to mend it.
    pub fn take_warnings(&self) -> Vec<String> {
        self.gpu.as_ref().map(|gpu| std::mem::take(&mut *gpu.warnings.lock())).unwrap_or_default()
    }

    /// What this rank has pinned of the pool.
    pub fn pin_cost(&self) -> PinCost {
        self.gpu.as_ref().map(|gpu| gpu.pinner.cost()).unwrap_or_default()
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Never blocks. The job's pages must not be reused until its outcome has been taken.
    pub fn submit(&self, job: Job) {
        self.submit_part(job, Arc::clone(&self.whole));
    }

    /// The same for other pages on this worker's device.
    pub fn submit_part(&self, job: Job, part: Arc<Part>) {
        self.begin_serving();
        let id = job.id;
        let queue = if job.direction == Direction::Load { &self.loads } else { &self.stores };
        if queue.try_send(Task::new(job, part)).is_err() {
            let _ = self.report.send(Outcome { id, blocks: Err(Error::QueueFull) });
        }
    }

    /// The outcomes so far, waiting at most `patience` for the first.
    pub fn take_outcomes(&self, patience: Duration) -> Vec<Outcome> {
        // Waiting for no time would still spin and yield the CPU, in every step of the engine.
        let first = (!patience.is_zero()).then(|| self.outcomes.recv_timeout(patience).ok());
        first.flatten().into_iter().chain(self.outcomes.try_iter()).collect()
    }
}
