//! A load or a store, and how it ended.

use std::sync::Arc;

use kvcache_core::{Key, Namespace};
use kvcache_transfer::Direction;
use kvcache_transfer::gpu::Fence;

use crate::Error;

/// Consecutive blocks to move: one for each page, unless a [`Part`](crate::Part) says otherwise.
#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    pub direction: Direction,
    pub namespace: Namespace,
    /// The key before `keys`, or the namespace digest at the start of a sequence.
    pub parent: Key,
    pub keys: Vec<Key>,
    pub pages: Vec<u32>,
    /// On a GPU: the end of the engine's work on these pages, for loads and stores alike.
    pub after: Option<Arc<Fence>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub id: u64,
    /// How many leading blocks are now in their pages (a load) or in the pool (a store).
    pub blocks: Result<usize, Error>,
}

impl Job {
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
