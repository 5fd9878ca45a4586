//! Runs one rank's loads and stores.
//!
//! Each job has exactly one outcome, reported once nothing touches its pages any more. Loads and
//! stores have a queue and a thread each, so neither waits for the other.

use std::io;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use kvcache_transfer::gpu::{GpuEngine, Paths, PinCost};
use kvcache_transfer::{CopyEngine, Direction, HostEngine};
use parking_lot::Mutex;

use crate::client::Client;
use crate::error::Error;
use crate::gpu_pool::Gpu;
use crate::job::{Job, Outcome};
use crate::pool::PoolUse;
use crate::queue::TransferQueue;
use crate::session::Identity;
use crate::task::Task;

const QUEUED_BATCHES_MAX: usize = 1 << 14;

#[derive(Debug)]
pub struct Worker {
    client: Arc<Client>,
    gpu: Option<Arc<Gpu>>,
    timeout: Arc<OnceLock<Duration>>,
    cut_short_at: Arc<Mutex<Option<Instant>>>,
    loads: Sender<Vec<Task>>,
    stores: Sender<Vec<Task>>,
    report: Sender<Outcome>,
    outcomes: Receiver<Outcome>,
    hurry: Sender<()>,
}

impl Worker {
    /// A worker for pages in host memory, with this many copying threads in each direction.
    pub fn new(socket: &Path, name: String, threads: NonZeroUsize) -> io::Result<Self> {
        Self::start(socket, name, [HostEngine::new(threads)?, HostEngine::new(threads)?], None)
    }

    /// A worker for pages on the GPU of `paths`, with a stream for each direction.
    pub fn on_gpu(socket: &Path, name: String, paths: Paths) -> io::Result<Self> {
        let engine = || GpuEngine::new(&paths).map_err(io::Error::other);
        let engines = [engine()?, engine()?];
        Self::start(socket, name, engines, Some(Gpu::new(paths)?.into()))
    }

    fn start(
        socket: &Path,
        name: String,
        [for_loads, for_stores]: [impl CopyEngine + 'static; 2],
        gpu: Option<Arc<Gpu>>,
    ) -> io::Result<Self> {
        let usage = gpu.clone().map_or(PoolUse::Host, PoolUse::Gpu);
        let identity = Identity { name, ..Identity::default() };
        let client = Arc::new(Client::start(socket, identity, usage)?);
        // This needs no bound of its own, since each submitted job adds exactly one outcome.
        let (report, outcomes) = crossbeam_channel::unbounded();
        let (timeout, (hurry, hurried)) = (Arc::default(), crossbeam_channel::bounded(1));
        let cut_short_at = Arc::default();
        let start_queue = |name: &str, engine: Box<dyn CopyEngine>| -> io::Result<_> {
            let (sender, submitted) = crossbeam_channel::bounded(QUEUED_BATCHES_MAX);
            let (client, timeout) = (Arc::clone(&client), Arc::clone(&timeout));
            let (waiting, outcomes) = (Default::default(), report.clone());
            let (hurry, submissions) = (hurried.clone(), [None; 2]);
            let queue = TransferQueue {
                client,
                engine,
                timeout,
                cut_short_at: Arc::clone(&cut_short_at),
                submitted,
                waiting,
                outcomes,
                hurry,
                submissions,
            };
            std::thread::Builder::new().name(name.into()).spawn(move || queue.run())?;
            Ok(sender)
        };
        let loads = start_queue("kvcache-load", Box::new(for_loads))?;
        let stores = start_queue("kvcache-store", Box::new(for_stores))?;
        Ok(Self { client, gpu, timeout, cut_short_at, loads, stores, report, outcomes, hurry })
    }

    /// Makes a job fail if the daemon does not answer its call in about this time. Later jobs then
    /// fail at once, until that answer comes. No copy is ever cut short. This can be set only once.
    pub fn set_timeout(&self, timeout: Duration) {
        let _ = self.timeout.set(timeout);
    }

    /// Maps the HBM tier on this thread, if a daemon answers within `timeout`. Otherwise that is
    /// done when a job first needs it.
    pub fn prepare_gpu(&self, timeout: Duration) {
        if let Ok(session) = self.client.attached(timeout).and_then(|()| self.client.session()) {
            session.pool.prepare_for_gpu();
        }
    }

    /// Says that the engine has captured its graphs, so that other threads may call the driver.
    pub fn begin_serving(&self) {
        if let Some(gpu) = &self.gpu {
            let _ = gpu.serving.set(());
        }
    }

    /// Messages for the log, about copies that are slower than they should be.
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

    /// Queues jobs. The loads among them share one call to the daemon, and so do the stores. This
    /// never blocks. A job's pages must not be reused until its outcome has been taken.
    pub fn submit(&self, jobs: impl IntoIterator<Item = Job>) {
        self.begin_serving();
        let (loads, stores): (Vec<_>, Vec<_>) =
            jobs.into_iter().map(Task::new).partition(|task| task.job.direction == Direction::Load);
        for (queue, tasks) in [(&self.loads, loads), (&self.stores, stores)] {
            if !tasks.is_empty()
                && let Err(refused) = queue.try_send(tasks)
            {
                for task in refused.into_inner() {
                    let _ = self.report.send(task.outcome(Some(Error::QueueFull)));
                }
            }
        }
    }

    /// Has the jobs so far take only what DRAM has, so that they end without a slow tier.
    pub fn cut_jobs_short(&self) {
        *self.cut_short_at.lock() = Some(Instant::now());
    }

    /// The outcomes so far, waiting at most `timeout` for the first.
    pub fn take_outcomes(&self, timeout: Duration) -> Vec<Outcome> {
        // Waiting for no time would still spin and yield the CPU, in every step of the engine.
        let first = (!timeout.is_zero()).then(|| {
            let _ = self.hurry.try_send(());
            self.outcomes.recv_timeout(timeout).ok()
        });
        first.flatten().into_iter().chain(self.outcomes.try_iter()).collect()
    }
}
