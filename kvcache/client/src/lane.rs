//! Runs the jobs of one direction, in order: lease, copy, finish.
//!
//! A call costs far more in waking threads and refilling CPU caches than in its own work, so jobs
//! that are queued together make their calls together.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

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

pub(crate) type Task = (Job, Arc<Part>);

pub(crate) struct Lane {
    pub client: Arc<Client>,
    pub engine: Box<dyn CopyEngine>,
    pub patience: Arc<OnceLock<Duration>>,
    pub report: Sender<Outcome>,
}

impl Lane {
    /// Returns once the queue is closed and empty.
    pub fn run(&mut self, queue: &Receiver<Task>) {
        let bytes = |(job, part): &Task| job.keys.len().saturating_mul(part.shard_bytes());
        let mut held_over = None;
        while let Some(first) = held_over.take().or_else(|| queue.recv().ok()) {
            let mut batch_bytes = bytes(&first);
            let mut batch = vec![first];
            while batch.len() < BATCH_JOBS_MAX
                && batch_bytes < BATCH_BYTES
                && let Ok(task) = queue.try_recv()
            {
                // The daemon takes a block only once its parent is committed.
                if batch.iter().any(|(earlier, _)| task.0.depends_on(earlier)) {
                    held_over = Some(task);
                    break;
                }
                batch_bytes = batch_bytes.saturating_add(bytes(&task));
                batch.push(task);
            }
            match self.client.session() {
                Ok(session) => self.run_batch(&session, &batch),
                Err(error) => {
                    batch.iter().for_each(|(job, _)| self.report(job, Err(error.clone())));
                }
            }
        }
    }

    fn run_batch(&mut self, session: &Arc<Session>, batch: &[Task]) {
        let (gpu, patience) = (session.pool.hbm_gpu(), self.patience_with(batch));
        let begin = |task| begin(session, task, gpu, patience);
        let grants = self.client.block_on(join_all(batch.iter().map(begin)));
        let mut leases = Vec::new();
        for (task @ (job, _), grant) in batch.iter().zip(grants) {
            let lease = grant.as_ref().ok().and_then(|grant| grant.reply.lease);
            let mut copied = false;
            let blocks = grant.and_then(|grant| {
                let blocks = self.copy(session, task, &grant)?;
                // Before the outcome, after which the engine may reuse the pages.
                copied = self.promote(session, task, &grant.reply);
                Ok(blocks)
            });
            // A load's pages are good already: the lease held their source for the whole copy.
            if job.direction == Direction::Load || lease.is_none() {
                self.report(job, blocks.clone());
            }
            leases.extend(lease.map(|lease| (job, lease, copied, blocks)));
        }
        let finish = async |(job, lease, copied, blocks): (&Job, _, _, Result<_, _>)| {
            let call = Arc::clone(session).finish(lease, copied);
            let finished = session.within(patience, call, |()| None).await;
            if job.direction == Direction::Store {
                self.report(job, finished.and(blocks));
            }
        };
        self.client.block_on(join_all(leases.into_iter().map(finish)));
    }

    fn patience_with(&self, batch: &[Task]) -> Option<Duration> {
        let tokens =
            |(job, _): &Task| job.keys.len() as u64 * u64::from(job.namespace.block_tokens);
        let tokens = batch.iter().map(tokens).fold(0, u64::saturating_add);
        let allowance = PATIENCE_PER_TOKEN * u32::try_from(tokens).unwrap_or(u32::MAX);
        Some(self.patience.get()?.saturating_add(allowance))
    }

    fn copy(
        &mut self,
        session: &Session,
        task @ (job, _): &Task,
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
        (job, part): &Task,
        direction: Direction,
        places: impl Iterator<Item = usize>,
        extents: &[v1::Extent],
        after: Option<&Fence>,
    ) -> Result<(), Error> {
        let (width, mut pages) = (part.groups.len(), Vec::new());
        for place in places {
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

    fn report(&self, job: &Job, blocks: Result<usize, Error>) {
        let _ = self.report.send(Outcome { id: job.id, blocks });
    }
}

async fn begin(
    session: &Arc<Session>,
    (job, part): &Task,
    gpu: &str,
    patience: Option<Duration>,
) -> Result<Grant, Error> {
    if job.keys.len() * part.groups.len() != job.pages.len() || part.shard_bytes() == 0 {
        let fault = format!("{} keys for {} pages", job.keys.len(), job.pages.len());
        return Err(Error::InvalidJob(fault));
    }
    if session.is_overdue() {
        return Err(Error::Overdue);
    }
    let request = v1::BeginRequest {
        session: session.id,
        namespace: Some(job.namespace.clone().into()),
        shard: part.shard,
        keys: job.keys.as_flattened().to_vec().into(),
        parent: job.parent.to_vec().into(),
        gpu: gpu.into(),
    };
    let call = Arc::clone(session).begin(job.direction, part.is_sparse, request);
    session.within(patience, call, |grant| grant.reply.lease).await
}
