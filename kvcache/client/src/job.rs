//! A load or a store, and how it ended.

use std::sync::Arc;

use kvcache_core::{Key, Namespace};
use kvcache_proto::KEYS_PER_CALL_MAX;
use kvcache_transfer::Direction;
use kvcache_transfer::gpu::Fence;

use crate::error::Error;
use crate::part::Part;

/// Consecutive blocks that one rank copies between its pages and the pool.
#[derive(Clone, Debug)]
pub struct Job {
    /// The caller's own number for the job, which its [`Outcome`] repeats.
    pub id: u64,
    pub direction: Direction,
    pub namespace: Namespace,
    pub part: Arc<Part>,
    /// The key before `keys`, or the namespace digest at the start of a sequence.
    pub parent: Key,
    pub keys: Vec<Key>,
    /// For each block in turn, its page in each of the part's groups.
    pub pages: Vec<u32>,
    /// Set for a store of blocks that the pool has dropped as duplicates. Lower tiers have those.
    pub is_write_back: bool,
    /// On a GPU, the copy waits for this fence, which follows the engine's own work on the pages.
    pub after: Option<Arc<Fence>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub id: u64,
    /// How many leading blocks are now in their pages (a load) or in the pool (a store).
    pub blocks: Result<usize, Error>,
}

impl Job {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let (keys, pages) = (self.keys.len(), self.pages.len());
        let fault = if keys * self.part.groups.len() != pages || self.part.shard_bytes() == 0 {
            format!("{keys} keys for {pages} pages")
        } else if keys > KEYS_PER_CALL_MAX {
            format!("{keys} keys exceed the limit of {KEYS_PER_CALL_MAX} in one call")
        } else {
            return Ok(());
        };
        Err(Error::InvalidJob(fault))
    }

    /// Whether this is a store that continues or repeats blocks of `earlier`.
    pub(crate) fn depends_on(&self, earlier: &Self) -> bool {
        // Two runs of chained keys overlap only if one has the other's first key.
        let starts_in =
            |job: &Self, other: &Self| job.keys.first().is_some_and(|key| other.keys.contains(key));
        self.direction == Direction::Store
            && (earlier.keys.contains(&self.parent)
                || starts_in(self, earlier)
                || starts_in(earlier, self))
    }
}
