//! Runs one rank's loads and stores.
//!
//! Each job has exactly one outcome, reported once nothing touches its pages any more. Loads and
//! stores have a lane each, so neither waits for the other.

use std::io;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use kvcache_transfer::{Direction, HostEngine, Kernel, Layout};

use crate::lane::Lane;
use crate::{Client, Error, Identity, Job, Outcome};

const QUEUED_JOBS_MAX: usize = 1 << 14;

#[derive(Debug)]
pub struct Worker {
    client: Arc<Client>,
    loads: Sender<Job>,
    stores: Sender<Job>,
    report: Sender<Outcome>,
    outcomes: Receiver<Outcome>,
}

impl Worker {
    /// `threads` copy in each direction. `shard` is this rank's place in a block.
    pub fn new(
        socket: &Path,
        name: String,
        layout: Arc<Layout>,
        shard: u32,
        threads: NonZeroUsize,
    ) -> io::Result<Self> {
        let client =
            Arc::new(Client::start(socket, Identity { name, ..Identity::default() }, true)?);
        // Bounded by the jobs submitted, each of which ends in one outcome.
        let (report, outcomes) = crossbeam_channel::unbounded();
        let start_lane = |name: &str| -> io::Result<Sender<Job>> {
            let (queue, jobs) = crossbeam_channel::bounded(QUEUED_JOBS_MAX);
            let lane = Lane {
                client: Arc::clone(&client),
                engine: HostEngine::new(Kernel::best(), threads)?,
                layout: Arc::clone(&layout),
                shard,
                report: report.clone(),
            };
            std::thread::Builder::new().name(name.into()).spawn(move || lane.run(&jobs))?;
            Ok(queue)
        };
        let (loads, stores) = (start_lane("kvcache-load")?, start_lane("kvcache-store")?);
        Ok(Self { client, loads, stores, report, outcomes })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Never blocks. The job's pages must not be reused until its outcome has been taken.
    pub fn submit(&self, job: Job) {
        let id = job.id;
        let queue = if job.direction == Direction::Load { &self.loads } else { &self.stores };
        if queue.try_send(job).is_err() {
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
