//! The progress of one job, from its submission to its outcome.

use std::time::{Duration, Instant};

use kvcache_proto::v1;
use kvcache_transfer::Direction;

use crate::error::Error;
use crate::job::{Job, Outcome};
use crate::timeouts::{ENGINE_TIER_TIMEOUT, TIER_TIMEOUT};

pub(crate) struct Task {
    pub job: Job,
    /// The number under which the daemon knows the job, once a round has sent it.
    pub cursor: Option<u64>,
    /// How many leading blocks the grants so far have covered.
    pub position: usize,
    /// How many of those blocks are in place. A store's are in place only once their lease has
    /// ended.
    pub confirmed: usize,
    pub submitted: Instant,
    /// When the job got its first answer, or its latest blocks.
    last_progress: Option<Instant>,
}

impl Task {
    pub fn new(job: Job) -> Self {
        let submitted = Instant::now();
        Self { job, cursor: None, position: 0, confirmed: 0, submitted, last_progress: None }
    }

    /// The request for the job's next grant. A new job is sent along with it.
    pub fn request(
        &mut self,
        new_cursor: impl FnOnce() -> u64,
        is_engine: bool,
        cut_short_at: Option<Instant>,
    ) -> v1::GrantRequest {
        let Job { direction, namespace, part, parent, keys, is_write_back, .. } = &self.job;
        let describe = || v1::Job {
            store: *direction == Direction::Store,
            sparse: part.is_sparse,
            namespace: Some(namespace.clone().into()),
            shard: part.shard,
            keys: keys.as_flattened().to_vec().into(),
            parent: parent.to_vec().into(),
            write_back: *is_write_back,
        };
        let open = self.cursor.is_none().then(|| describe().into());
        let cursor = *self.cursor.get_or_insert_with(new_cursor);
        let is_cut_short = cut_short_at.is_some_and(|time| self.submitted <= time);
        v1::GrantRequest {
            cursor,
            open,
            tiered: !is_cut_short && self.may_wait_for_tiers(is_engine),
        }
    }

    /// Whether the job may still wait for a lower tier. If not, it takes what DRAM has, and ends.
    fn may_wait_for_tiers(&self, is_engine: bool) -> bool {
        let stalled_for = self.last_progress.map_or(Duration::ZERO, |time| time.elapsed());
        match self.job.direction {
            _ if !is_engine => stalled_for < TIER_TIMEOUT,
            Direction::Load => stalled_for < ENGINE_TIER_TIMEOUT,
            Direction::Store => self.submitted.elapsed() < ENGINE_TIER_TIMEOUT,
        }
    }

    pub fn advance(&mut self, blocks: usize) {
        self.position = self.job.keys.len().min(self.position + blocks);
        if blocks > 0 || self.last_progress.is_none() {
            self.last_progress = Some(Instant::now());
        }
    }

    /// The pages of the blocks at these offsets from the job's position.
    pub fn pages(&self, offsets: impl Iterator<Item = usize>) -> Result<Vec<u32>, Error> {
        let (width, mut pages) = (self.job.part.groups.len(), Vec::new());
        for block in offsets.map(|offset| self.position + offset) {
            let own = self.job.pages.get(block * width..(block + 1) * width);
            let fault = || Error::InvalidJob("the lease has more blocks than the job".into());
            pages.extend_from_slice(own.ok_or_else(fault)?);
        }
        Ok(pages)
    }

    /// A job that fails part of the way still reports the blocks that it did move.
    pub fn outcome(&self, error: Option<Error>) -> Outcome {
        let blocks = error.filter(|_| self.confirmed == 0).map_or(Ok(self.confirmed), Err);
        Outcome { id: self.job.id, blocks }
    }
}
