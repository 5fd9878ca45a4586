//! Runs the jobs of one direction, in order: lease, copy, finish.
//!
//! A call costs far more in waking threads and refilling CPU caches than in its own work, so jobs
//! that are queued together make their calls together.

use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use futures_util::future::join_all;
use kvcache_proto::v1;
use kvcache_transfer::{CopyEngine, Direction, Layout, Plan};

use crate::session::Session;
use crate::{Client, Error, Job, Outcome};

const BATCH_JOBS_MAX: usize = 64;
/// A batch takes no more jobs past this size, since its stores become visible only at its end.
const BATCH_BYTES: usize = 1 << 30;

pub(crate) struct Lane {
    pub client: Arc<Client>,
    pub engine: Box<dyn CopyEngine>,
    pub layout: Arc<Layout>,
    pub shard: u32,
    pub report: Sender<Outcome>,
}

impl Lane {
    /// Returns once the queue is closed and empty.
    pub fn run(&mut self, queue: &Receiver<Job>) {
        let mut held_over = None;
        while let Some(first) = held_over.take().or_else(|| queue.recv().ok()) {
            let mut pages = first.pages.len();
            let mut batch = vec![first];
            while batch.len() < BATCH_JOBS_MAX
                && pages.saturating_mul(self.layout.page_bytes()) < BATCH_BYTES
                && let Ok(job) = queue.try_recv()
            {
                // The daemon takes a block only once its parent is committed.
                if batch.iter().any(|earlier| job.depends_on(earlier)) {
                    held_over = Some(job);
                    break;
                }
                pages += job.pages.len();
                batch.push(job);
            }
            match self.client.session() {
                Ok(session) => self.run_batch(&session, &batch),
                Err(error) => batch.iter().for_each(|job| self.report(job, Err(error.clone()))),
            }
        }
    }

    fn run_batch(&mut self, session: &Session, batch: &[Job]) {
        let gpu = session.pool.hbm_gpu();
        let grants =
            self.client.block_on(join_all(batch.iter().map(|job| self.begin(session, job, gpu))));
        let mut leases = Vec::new();
        for (job, grant) in batch.iter().zip(grants) {
            let lease = grant.as_ref().ok().and_then(|grant| grant.lease);
            let mut copied = false;
            let blocks = grant.and_then(|grant| {
                let blocks = self.copy(session, job, &grant)?;
                // Before the outcome, after which the engine may reuse the pages.
                copied = self.promote(session, job, &grant);
                Ok(blocks)
            });
            // A load's pages are good already: the lease held their source for the whole copy.
            if job.direction == Direction::Load || lease.is_none() {
                self.report(job, blocks.clone());
            }
            leases.extend(lease.map(|lease| (job, lease, copied, blocks)));
        }
        let finish = |(job, lease, copied, blocks)| {
            self.finish(
                session,
                job,
                v1::FinishRequest { session: session.id, lease, copied },
                blocks,
            )
        };
        self.client.block_on(join_all(leases.into_iter().map(finish)));
    }

    async fn begin(
        &self,
        session: &Session,
        job: &Job,
        gpu: &str,
    ) -> Result<v1::BeginResponse, Error> {
        if job.keys.len() != job.pages.len() {
            let fault = format!("{} keys for {} pages", job.keys.len(), job.pages.len());
            return Err(Error::InvalidJob(fault));
        }
        let request = v1::BeginRequest {
            session: session.id,
            namespace: Some(job.namespace.clone().into()),
            shard: self.shard,
            keys: job.keys.as_flattened().to_vec().into(),
            parent: job.parent.to_vec().into(),
            gpu: gpu.into(),
        };
        let begin = session.call(async |mut rpc| match job.direction {
            Direction::Load => rpc.begin_load(request).await,
            Direction::Store => rpc.begin_store(request).await,
        });
        begin.await
    }

    fn copy(
        &mut self,
        session: &Session,
        job: &Job,
        grant: &v1::BeginResponse,
    ) -> Result<usize, Error> {
        let start = grant.skipped_blocks as usize;
        let end = start + grant.blocks as usize;
        let pages = (job.pages.get(start..end))
            .ok_or_else(|| Error::InvalidJob("the lease has more blocks than the job".into()))?;
        let spans = session.pool.resolve(&grant.extents)?;
        let plan = Plan::new(job.direction, Arc::clone(&self.layout), pages.to_vec(), spans)?;
        if !pages.is_empty() {
            self.engine.run(plan, job.after.as_deref())?;
        }
        Ok(end)
    }

    /// Copies pages that were just loaded on into the HBM tier. The load stands even if this fails.
    fn promote(&mut self, session: &Session, job: &Job, grant: &v1::BeginResponse) -> bool {
        let mut copy = || -> Result<(), Error> {
            let page = |&place: &u32| job.pages.get(place as usize).copied();
            let pages = grant.promoted_blocks.iter().filter_map(page).collect();
            let spans = session.pool.resolve(&grant.promoted_extents)?;
            let plan = Plan::new(Direction::Store, Arc::clone(&self.layout), pages, spans)?;
            Ok(self.engine.run(plan, None)?)
        };
        let result = if grant.promoted_blocks.is_empty() { Ok(()) } else { copy() };
        result.inspect_err(|error| session.pool.stop_using_hbm(error)).is_ok()
    }

    async fn finish(
        &self,
        session: &Session,
        job: &Job,
        request: v1::FinishRequest,
        blocks: Result<usize, Error>,
    ) {
        let finished = session.call(async |mut rpc| rpc.finish(request).await).await;
        if job.direction == Direction::Store {
            self.report(job, finished.and(blocks));
        }
    }

    fn report(&self, job: &Job, blocks: Result<usize, Error>) {
        let _ = self.report.send(Outcome { id: job.id, blocks });
    }
}
