//! Runs one rank's loads and stores.
//!
//! Each job has exactly one outcome, reported once nothing touches its pages any more. Loads and
//! stores have a thread each, so neither waits for the other, and each kind runs in order, which
//! puts a block in the pool before its children.

use std::io;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use kvcache_core::{Key, Namespace};
use kvcache_proto::v1;
use kvcache_transfer::{Direction, HostEngine, Kernel, Layout, Plan};

use crate::session::Session;
use crate::{Client, Error, Identity};

const QUEUED_JOBS_MAX: usize = 1 << 14;

/// Consecutive blocks to move, one for each page.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    pub direction: Direction,
    pub namespace: Namespace,
    /// The key before `keys`, or the namespace digest at the start of a sequence.
    pub parent: Key,
    pub keys: Vec<Key>,
    pub pages: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub id: u64,
    /// How many leading blocks are now in their pages (a load) or in the pool (a store).
    pub blocks: Result<usize, Error>,
}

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
            (std::thread::Builder::new().name(name.into()))
                .spawn(move || jobs.iter().for_each(|job| lane.run(job)))?;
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

struct Lane {
    client: Arc<Client>,
    engine: HostEngine,
    layout: Arc<Layout>,
    shard: u32,
    report: Sender<Outcome>,
}

impl Lane {
    fn run(&self, job: Job) {
        let report = |blocks| drop(self.report.send(Outcome { id: job.id, blocks }));
        let (session, grant) = match self.begin(&job) {
            Ok(begun) => begun,
            Err(error) => return report(Err(error)),
        };
        let Some(lease) = grant.lease else { return report(Ok(grant.skipped_blocks as usize)) };
        let blocks = self.copy(&session, &job, &grant);
        let request = v1::FinishRequest { session: session.id, lease, copied: blocks.is_ok() };
        let finish = session.call(async |mut rpc| rpc.finish(request).await);
        match job.direction {
            // The pages are good already: the lease held their source for the whole copy.
            Direction::Load => {
                report(blocks);
                let _ = self.client.block_on(finish);
            }
            Direction::Store => report(self.client.block_on(finish).and(blocks)),
        }
    }

    fn begin(&self, job: &Job) -> Result<(Arc<Session>, v1::BeginResponse), Error> {
        if job.keys.len() != job.pages.len() {
            let fault = format!("{} keys for {} pages", job.keys.len(), job.pages.len());
            return Err(Error::InvalidJob(fault));
        }
        let session = self.client.session()?;
        let request = v1::BeginRequest {
            session: session.id,
            namespace: Some(job.namespace.clone().into()),
            shard: self.shard,
            keys: job.keys.as_flattened().to_vec().into(),
            parent: job.parent.to_vec().into(),
        };
        let grant = self.client.block_on(session.call(async |mut rpc| match job.direction {
            Direction::Load => rpc.begin_load(request).await,
            Direction::Store => rpc.begin_store(request).await,
        }))?;
        Ok((session, grant))
    }

    fn copy(
        &self,
        session: &Session,
        job: &Job,
        grant: &v1::BeginResponse,
    ) -> Result<usize, Error> {
        let start = grant.skipped_blocks as usize;
        let end = start + grant.blocks as usize;
        let pages = (job.pages.get(start..end))
            .ok_or_else(|| Error::InvalidJob("the lease has more blocks than the job".into()))?;
        let spans = session.pool.resolve(&grant.extents)?;
        self.engine.copy(Plan::new(
            job.direction,
            Arc::clone(&self.layout),
            pages.to_vec(),
            spans,
        )?);
        Ok(end)
    }
}
