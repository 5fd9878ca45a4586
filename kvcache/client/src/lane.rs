//! Runs the jobs of one direction, in order: lease, copy, finish.
//!
//! A call costs far more in waking threads and refilling CPU caches than in its own work, so jobs
//! that are queued together make their calls together. A job whose blocks pass through the pool
//! takes several such rounds, and others join those, so none waits for another's disk.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use futures_util::future::join_all;
use kvcache_proto::v1;
use kvcache_transfer::gpu::Fence;
use kvcache_transfer::{CopyEngine, Direction};

use crate::session::{Grant, Session};
use crate::{Client, Error, Job, Outcome, Part};

const BATCH_JOBS_MAX: usize = 64;
/// A batch takes no more jobs past this size, since its stores become visible only at its end.
const BATCH_BYTES: usize = 1 << 30;
/// A long job takes the daemon longer, and is worth a longer wait: this is a twentieth of what a
/// fast engine needs to compute a token.
const PATIENCE_PER_TOKEN: Duration = Duration::from_nanos(500);
/// For an engine: how long a store may keep its pages for the sake of lower tiers, and how long a
/// load may get nothing from them.
const ENGINE_TIER_PATIENCE: Duration = Duration::from_secs(5);
/// For any other caller: how long a job may get nowhere.
const TIER_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Task {
    job: Job,
    part: Arc<Part>,
    /// Leading blocks that are in place.
    done: usize,
    submitted: Instant,
    /// When it last got somewhere, or had its first turn.
    advanced: Option<Instant>,
    is_waiting: bool,
}

impl Task {
    pub fn new(job: Job, part: Arc<Part>) -> Self {
        Self { job, part, done: 0, submitted: Instant::now(), advanced: None, is_waiting: false }
    }
}

pub(crate) struct Lane {
    pub client: Arc<Client>,
    pub engine: Box<dyn CopyEngine>,
    pub patience: Arc<OnceLock<Duration>>,
    pub report: Sender<Outcome>,
}

impl Lane {
    /// Returns once the queue is closed and empty.
    pub fn run(&mut self, queue: &Receiver<Task>) {
        let (mut batch, mut held_over) = (Vec::<Task>::new(), None);
        loop {
            if batch.is_empty() && held_over.is_none() {
                let Ok(first) = queue.recv() else { return };
                held_over = Some(first);
            }
            let mut new_bytes = 0usize;
            while batch.len() < BATCH_JOBS_MAX
                && new_bytes < BATCH_BYTES
                && let Some(task) = held_over.take().or_else(|| queue.try_recv().ok())
            {
                // The daemon takes a block only once its parent is committed.
                if batch.iter().any(|earlier| task.job.depends_on(&earlier.job)) {
                    held_over = Some(task);
                    break;
                }
                let bytes = task.job.keys.len().saturating_mul(task.part.shard_bytes());
                new_bytes = new_bytes.saturating_add(bytes);
                batch.push(task);
            }
            match self.client.session() {
                Ok(session) => batch = self.run_round(&session, batch),
                Err(error) => {
                    batch.drain(..).for_each(|task| _ = self.settle(task, Err(error.clone())))
                }
            }
        }
    }

    /// Returns the tasks that need another.
    fn run_round(&mut self, session: &Arc<Session>, batch: Vec<Task>) -> Vec<Task> {
        let (gpu, patience) = (session.pool.hbm_gpu(), self.patience_with(&batch));
        let wait = batch.iter().all(|task| task.is_waiting);
        let begin = |task| begin(session, task, gpu, patience, (self.may_use_tiers(task), wait));
        let client = Arc::clone(&self.client);
        let mut calls = Vec::from_iter(batch.iter().map(begin)).into_iter();
        // The first goes ahead, and is copied while the daemon answers the rest. A call that waits
        // for a lower tier would hold them up instead.
        let first = (!wait).then(|| calls.next()).flatten().map(|call| client.block_on(call));
        let rest = Vec::from_iter(calls.map(|call| client.spawn(call))).into_iter().map(|call| {
            client.block_on(call).unwrap_or_else(|error| Err(Error::Lost(error.to_string())))
        });
        let (mut leases, mut stores, mut unfinished) = (Vec::new(), Vec::new(), Vec::new());
        for (task, grant) in batch.into_iter().zip(first.into_iter().chain(rest)) {
            let lease = grant.as_ref().ok().and_then(|grant| grant.reply.lease);
            let mut copied = false;
            let step = grant.and_then(|grant| {
                let blocks = self.copy(session, &task, &grant)?;
                // Before the outcome, after which the engine may reuse the pages.
                copied = self.promote(session, &task, &grant.reply);
                Ok((blocks, grant.reply.more))
            });
            // A load's pages are good already: the lease held their source for the whole copy.
            if task.job.direction == Direction::Load || lease.is_none() {
                unfinished.extend(self.settle(task, step));
            } else {
                stores.push((leases.len(), task, step));
            }
            leases.extend(lease.map(|lease| (lease, copied)));
        }
        let finish = |(lease, copied)| {
            session.within(patience, Arc::clone(session).finish(lease, copied), |()| None)
        };
        let finished = self.client.block_on(join_all(leases.into_iter().map(finish)));
        for (lease, task, step) in stores {
            unfinished.extend(self.settle(task, finished[lease].clone().and(step)));
        }
        unfinished
    }

    /// A job that may not has one last round, with what the pool itself can do.
    fn may_use_tiers(&self, task: &Task) -> bool {
        let idle = task.advanced.map_or(Duration::ZERO, |advanced| advanced.elapsed());
        match (self.patience.get(), task.job.direction) {
            (None, _) => idle < TIER_PATIENCE,
            (_, Direction::Load) => idle < ENGINE_TIER_PATIENCE,
            (_, Direction::Store) => task.submitted.elapsed() < ENGINE_TIER_PATIENCE,
        }
    }

    /// `step` has the blocks that a round has added, and whether more follow. Returns the task if so.
    fn settle(&self, mut task: Task, step: Result<(usize, bool), Error>) -> Option<Task> {
        let blocks = match step {
            Ok((blocks, more)) => {
                task.done = task.job.keys.len().min(task.done + blocks);
                task.is_waiting = blocks == 0;
                task.advanced = task.advanced.filter(|_| blocks == 0).or(Some(Instant::now()));
                if more && task.done < task.job.keys.len() {
                    return Some(task);
                }
                Ok(task.done)
            }
            Err(error) if task.done == 0 => Err(error),
            Err(_) => Ok(task.done),
        };
        let _ = self.report.send(Outcome { id: task.job.id, blocks });
        None
    }

    fn patience_with(&self, batch: &[Task]) -> Option<Duration> {
        let tokens =
            |Task { job, .. }: &Task| job.keys.len() as u64 * u64::from(job.namespace.block_tokens);
        let tokens = batch.iter().map(tokens).fold(0, u64::saturating_add);
        let allowance = PATIENCE_PER_TOKEN * u32::try_from(tokens).unwrap_or(u32::MAX);
        Some(self.patience.get()?.saturating_add(allowance))
    }

    fn copy(
        &mut self,
        session: &Session,
        task @ Task { job, .. }: &Task,
        Grant { reply: grant, places }: &Grant,
    ) -> Result<usize, Error> {
        let start = grant.skipped_blocks as usize;
        let end = start + grant.blocks as usize;
        let run = if places.is_none() { start..end } else { 0..0 };
        let places = places.iter().flatten().map(|&place| place as usize).chain(run);
        let after = job.after.as_deref();
        self.move_blocks(session, task, job.direction, places, &grant.extents, after)?;
        Ok(end)
    }

    /// Copies pages that were just loaded on into the HBM tier. The load stands even if this fails.
    fn promote(&mut self, session: &Session, task: &Task, grant: &v1::BeginResponse) -> bool {
        let places = grant.promoted_blocks.iter().map(|&place| place as usize);
        self.move_blocks(session, task, Direction::Store, places, &grant.promoted_extents, None)
            .inspect_err(|error| session.pool.stop_using_hbm(error))
            .is_ok()
    }

    /// Between `extents` and the pages of the job's blocks at `places`.
    fn move_blocks(
        &mut self,
        session: &Session,
        Task { job, part, done, .. }: &Task,
        direction: Direction,
        places: impl Iterator<Item = usize>,
        extents: &[v1::Extent],
        after: Option<&Fence>,
    ) -> Result<(), Error> {
        let (width, mut pages) = (part.groups.len(), Vec::new());
        for place in places.map(|place| done + place) {
            let block = job.pages.get(place * width..(place + 1) * width).ok_or_else(|| {
                Error::InvalidJob("the lease has more blocks than the job".into())
            })?;
            pages.extend_from_slice(block);
        }
        for plan in part.plans(direction, &pages, session.pool.resolve(extents)?)? {
            if plan.bytes() > 0 {
                self.engine.run(plan, after)?;
            }
        }
        Ok(())
    }
}

fn begin(
    session: &Arc<Session>,
    Task { job, part, done, .. }: &Task,
    gpu: &str,
    patience: Option<Duration>,
    (tiered, wait): (bool, bool),
) -> impl Future<Output = Result<Grant, Error>> + use<> {
    let is_valid = job.keys.len() * part.groups.len() == job.pages.len() && part.shard_bytes() > 0;
    let fault =
        (!is_valid).then(|| format!("{} keys for {} pages", job.keys.len(), job.pages.len()));
    let (before, keys) = job.keys.split_at(*done);
    let parent = before.last().filter(|_| !part.is_sparse).unwrap_or(&job.parent);
    let request = v1::BeginRequest {
        session: session.id,
        namespace: Some(job.namespace.clone().into()),
        shard: part.shard,
        keys: keys.as_flattened().to_vec().into(),
        parent: parent.to_vec().into(),
        gpu: gpu.into(),
        tiered,
        wait,
    };
    let call = Arc::clone(session).begin(job.direction, part.is_sparse, request);
    let session = Arc::clone(session);
    async move {
        if let Some(fault) = fault {
            return Err(Error::InvalidJob(fault));
        }
        if session.is_overdue() {
            return Err(Error::Overdue);
        }
        session.within(patience, call, |grant| grant.reply.lease).await
    }
}
