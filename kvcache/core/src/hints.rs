//! A hint protects a prefix from eviction between a lookup and the load that may follow it.
//!
//! A lookup often leads to no load, so nothing waits for a hint to end: it expires by itself.

use std::collections::HashMap;
use std::time::Duration;

use crate::ids::BlockId;
use crate::index::{Index, Shards};

pub const HINT_LIFETIME: Duration = Duration::from_secs(1);
const HINTS_MAX: usize = 4096;

#[derive(Debug)]
struct Hint {
    expires: Duration,
    loaded: Shards,
    /// The hit's earlier sparse blocks, which a reference to its last block does not protect.
    others: Vec<BlockId>,
}

impl Hint {
    fn end(self, index: &mut Index, tip: BlockId) {
        self.others.into_iter().chain([tip]).for_each(|block| index.release(block));
    }
}

#[derive(Debug, Default)]
pub(crate) struct Hints(HashMap<BlockId, Hint>);

impl Hints {
    pub fn add(&mut self, index: &mut Index, tip: BlockId, now: Duration) {
        self.add_with(index, tip, Vec::new(), now);
    }

    pub fn add_sparse(&mut self, index: &mut Index, mut blocks: Vec<BlockId>, now: Duration) {
        // Repeated keys must not make a hint larger than the pool.
        blocks.truncate(index.len());
        if let Some(tip) = blocks.pop() {
            self.add_with(index, tip, blocks, now);
        }
    }

    fn add_with(&mut self, index: &mut Index, tip: BlockId, others: Vec<BlockId>, now: Duration) {
        if self.0.len() >= HINTS_MAX {
            self.expire(index, now);
        }
        if self.0.len() >= HINTS_MAX {
            return;
        }
        others.iter().chain([&tip]).for_each(|&block| index.add_ref(block));
        let hint = Hint { expires: now + HINT_LIFETIME, loaded: Shards::default(), others };
        if let Some(earlier) = self.0.insert(tip, hint) {
            earlier.end(index, tip);
        }
    }

    /// Ends a hint early, once every rank has its lease.
    pub fn note_load(&mut self, index: &mut Index, tip: BlockId, shard: usize) {
        let Some(hint) = self.0.get_mut(&tip) else { return };
        hint.loaded.insert(shard);
        if hint.loaded.len() == index.get(tip).slots.len()
            && let Some(hint) = self.0.remove(&tip)
        {
            hint.end(index, tip);
        }
    }

    pub fn expire(&mut self, index: &mut Index, now: Duration) {
        for (tip, hint) in self.0.extract_if(|_, hint| hint.expires <= now) {
            hint.end(index, tip);
        }
    }
}
