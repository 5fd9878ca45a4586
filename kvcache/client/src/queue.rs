//! Runs a rank's loads, or its stores, in rounds.
//!
//! A round is one `Transfer` call and then the copies that it grants. The call ends the leases of
//! the round before, opens new jobs, and gets each job's next blocks. A job that DRAM can serve
//! needs one grant. One that streams from or to a lower tier needs several, and other jobs join
//! those rounds instead of waiting for it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, select};
use kvcache_proto::{KEYS_PER_CALL_MAX, v1};
use kvcache_transfer::{CopyEngine, Direction};
use parking_lot::Mutex;

use crate::client::Client;
use crate::error::Error;
use crate::job::Outcome;
use crate::session::Session;
use crate::task::Task;
use crate::timeouts::TIMEOUT_PER_TOKEN;

const ROUND_JOBS_MAX: usize = 64;
/// A round opens no more jobs past this size, since its stores become visible only at its end.
const ROUND_BYTES: usize = 1 << 30;
/// While an engine stores at least this often, one step's leases are ended by the next step's call.
/// That halves the calls.
const STEP_TIME_MAX: Duration = Duration::from_millis(25);
/// Only stores of up to this many blocks wait in that way, since they keep few pages from reuse.
const WAITING_BLOCKS_MAX: usize = 8;

pub(crate) struct TransferQueue {
    pub client: Arc<Client>,
    pub engine: Box<dyn CopyEngine>,
    /// The time limit of each call. Only an engine sets one, so that a slow daemon fails its jobs
    /// long before the session times out.
    pub timeout: Arc<OnceLock<Duration>>,
    /// Jobs that were submitted up to this time no longer wait for lower tiers.
    pub cut_short_at: Arc<Mutex<Option<Instant>>>,
    pub submitted: Receiver<Vec<Task>>,
    /// Submitted jobs that have not joined a round yet.
    pub waiting: VecDeque<Task>,
    pub outcomes: Sender<Outcome>,
    /// This gets a message whenever the engine starts to wait for outcomes.
    pub hurry: Receiver<()>,
    /// When the last two batches were submitted.
    pub submissions: [Option<Instant>; 2],
}

/// What one round leaves for the next.
#[derive(Default)]
struct Round {
    /// The jobs that ask for a grant.
    active: Vec<Task>,
    /// Stores that have made their last copy, or failed at it, and wait for their lease to end.
    finishing: Vec<(Task, Option<Error>)>,
    finish: Vec<v1::FinishedLease>,
    close: Vec<u64>,
}

impl TransferQueue {
    /// Returns once the worker has been dropped and every job has its outcome.
    pub fn run(mut self) {
        while let Ok(tasks) = self.submitted.recv() {
            self.receive(tasks);
            while !self.waiting.is_empty() {
                match self.client.session() {
                    Ok(session) => self.run_rounds(&session),
                    Err(error) => self.waiting.drain(..).for_each(|task| {
                        let _ = self.outcomes.send(task.outcome(Some(error.clone())));
                    }),
                }
            }
        }
    }

    /// Returns when there is nothing left to do, or a call has failed.
    fn run_rounds(&mut self, session: &Arc<Session>) {
        let mut round = Round::default();
        loop {
            self.admit(&mut round.active);
            if let Some(time) = self.time_to_next_step(&round) {
                select! {
                    recv(self.submitted) -> tasks => self.receive(tasks.unwrap_or_default()),
                    recv(self.hurry) -> _ => {}
                    default(time) => {}
                }
                self.admit(&mut round.active);
            }
            // A finishing store always has its lease in `finish`.
            if round.active.is_empty() && round.finish.is_empty() && round.close.is_empty() {
                return;
            }
            let Some(next) = self.run_round(session, round) else { return };
            round = next;
        }
    }

    fn receive(&mut self, tasks: Vec<Task>) {
        if let Some(first) = tasks.first() {
            self.submissions = [self.submissions[1], Some(first.submitted)];
        }
        self.waiting.extend(tasks);
    }

    /// How long a round that would only end small stores should wait for more jobs, if at all.
    fn time_to_next_step(&self, round: &Round) -> Option<Duration> {
        let [Some(before), Some(last)] = self.submissions else { return None };
        let is_small = |(task, _): &(Task, _)| {
            task.job.keys.len() <= WAITING_BLOCKS_MAX && !task.job.is_write_back
        };
        let may_wait = self.timeout.get().is_some()
            && last - before <= STEP_TIME_MAX
            && round.active.is_empty()
            && !round.finishing.is_empty()
            && round.finishing.iter().all(is_small);
        STEP_TIME_MAX.checked_sub(last.elapsed()).filter(|_| may_wait)
    }

    /// Adds waiting jobs to a round, in the order of their submission.
    fn admit(&mut self, tasks: &mut Vec<Task>) {
        let (mut keys, mut bytes) = (0, 0usize);
        while tasks.len() < ROUND_JOBS_MAX && bytes < ROUND_BYTES {
            if self.waiting.is_empty() {
                self.receive(self.submitted.try_recv().unwrap_or_default());
            }
            // The daemon takes a block only once its parent is committed.
            let may_join = |Task { job, .. }: &mut Task| {
                (keys == 0 || keys + job.keys.len() <= KEYS_PER_CALL_MAX)
                    && tasks.iter().all(|other| !job.depends_on(&other.job))
            };
            let Some(task) = self.waiting.pop_front_if(may_join) else { return };
            if let Err(error) = task.job.validate() {
                self.report(&task, Some(error));
                continue;
            }
            keys += task.job.keys.len();
            bytes = bytes.saturating_add(task.job.keys.len() * task.job.part.shard_bytes());
            tasks.push(task);
        }
    }

    /// If the call fails, so do all of the round's jobs, and there is no next round.
    fn run_round(&mut self, session: &Arc<Session>, round: Round) -> Option<Round> {
        let Round { mut active, finishing, finish, close } = round;
        let is_engine = self.timeout.get().is_some();
        let cut_short_at = *self.cut_short_at.lock();
        let requests = active
            .iter_mut()
            .map(|task| task.request(|| session.new_cursor(), is_engine, cut_short_at));
        let request = v1::TransferRequest {
            session: session.id,
            finish,
            close,
            requests: requests.collect(),
            gpu: session.pool.hbm_gpu().into(),
            // A wait would delay the outcomes of the stores that are finishing.
            wait: finishing.is_empty(),
        };
        let all_tasks = || finishing.iter().map(|(task, _)| task).chain(&active);
        let timeout = self.timeout_for(all_tasks());
        let grants = match self.client.run(Arc::clone(session).transfer(request, timeout)) {
            Ok(grants) => grants,
            Err(error) => {
                all_tasks().for_each(|task| self.report(task, Some(error.clone())));
                return None;
            }
        };
        for (mut task, error) in finishing {
            task.confirmed = task.position;
            self.report(&task, error);
        }
        let mut next = Round::default();
        for (task, grant) in active.into_iter().zip(grants) {
            self.use_grant(session, task, grant, &mut next);
        }
        Some(next)
    }

    /// Copies what was granted, and then reports the job's outcome or adds it to the `next` round.
    fn use_grant(
        &mut self,
        session: &Session,
        mut task: Task,
        answer: v1::CursorGrant,
        next: &mut Round,
    ) {
        task.confirmed = task.position;
        // If the daemon ran a call twice, the cursor has moved past a lease that this client never
        // saw. Only ending the session releases that lease.
        if answer.start as usize != task.position {
            let error = Error::Lost("a grant does not start where the last one ended".into());
            return self.report(&task, Some(session.fail(error)));
        }
        let Some(grant) = &answer.grant else {
            return self.report(&task, Some(Error::Refused(answer.refusal)));
        };
        let error = self.copy(session, &task, &answer, grant).err();
        // Promotion reads the pages, so it must end before the outcome lets the engine reuse them.
        let copied = error.is_none() && self.promote(session, &task, grant);
        next.finish.extend(grant.lease.map(|lease| v1::FinishedLease { lease, copied }));
        if error.is_none() {
            task.advance(grant.skipped_blocks as usize + grant.blocks as usize);
        }
        // A store counts only once the next call has committed it. A load's pages are valid now.
        let needs_commit = task.job.direction == Direction::Store && grant.lease.is_some();
        if !needs_commit {
            task.confirmed = task.position;
        }
        next.close.extend(task.cursor.filter(|_| grant.more && error.is_some()));
        match error {
            None if grant.more => next.active.push(task),
            error if needs_commit => next.finishing.push((task, error)),
            error => self.report(&task, error),
        }
    }

    /// Copies between the grant's extents in the pool and the job's pages.
    fn copy(
        &mut self,
        session: &Session,
        task: &Task,
        answer: &v1::CursorGrant,
        grant: &v1::BeginResponse,
    ) -> Result<(), Error> {
        let (job, first) = (&task.job, grant.skipped_blocks as usize);
        let pages = if job.direction == Direction::Store && job.part.is_sparse {
            task.pages(answer.places.iter().map(|&offset| offset as usize))?
        } else {
            task.pages(first..first + grant.blocks as usize)?
        };
        let spans = session.pool.resolve(&grant.extents)?;
        job.part.copy(&mut *self.engine, job.direction, &pages, spans, job.after.as_deref())
    }

    /// Copies pages that were just loaded on into the HBM tier. The load stands even if this fails.
    fn promote(&mut self, session: &Session, task: &Task, grant: &v1::BeginResponse) -> bool {
        let mut copy = || {
            let pages = task.pages(grant.promoted_blocks.iter().map(|&offset| offset as usize))?;
            let spans = session.pool.resolve(&grant.promoted_extents)?;
            task.job.part.copy(&mut *self.engine, Direction::Store, &pages, spans, None)
        };
        grant.promoted_blocks.is_empty()
            || copy().inspect_err(|error| session.pool.stop_using_hbm(error)).is_ok()
    }

    fn timeout_for<'a>(&self, tasks: impl Iterator<Item = &'a Task>) -> Option<Duration> {
        let tokens =
            |Task { job, .. }: &Task| job.keys.len() as u64 * u64::from(job.namespace.block_tokens);
        let tokens = tasks.map(tokens).fold(0, u64::saturating_add);
        let extra = TIMEOUT_PER_TOKEN * u32::try_from(tokens).unwrap_or(u32::MAX);
        Some(self.timeout.get()?.saturating_add(extra))
    }

    fn report(&self, task: &Task, error: Option<Error>) {
        let _ = self.outcomes.send(task.outcome(error));
    }
}
