//! Hints keep a prefix between a lookup and the load that may follow it.
//!
//! A lookup often leads to no load, so a hint is never waited for: it lapses by itself.

use std::collections::HashMap;
use std::time::Duration;

use crate::index::{BlockId, Index, Shards};

pub const HINT_LIFETIME: Duration = Duration::from_secs(1);
const HINTS_MAX: usize = 4096;

#[derive(Debug)]
struct Hint {
    expires: Duration,
    loaded: Shards,
}

#[derive(Debug, Default)]
pub(crate) struct Hints(HashMap<BlockId, Hint>);

impl Hints {
    pub fn add(&mut self, index: &mut Index, tip: BlockId, now: Duration) {
        if self.0.len() >= HINTS_MAX {
            self.expire(index, now);
        }
        if self.0.len() >= HINTS_MAX {
            return;
        }
        let hint = Hint { expires: now + HINT_LIFETIME, loaded: Shards::default() };
        if self.0.insert(tip, hint).is_none() {
            index.hold(tip);
        }
    }

    /// Ends a hint early, once every rank has its lease.
    pub fn note_load(&mut self, index: &mut Index, tip: BlockId, shard: usize) {
        let Some(hint) = self.0.get_mut(&tip) else { return };
        hint.loaded.insert(shard);
        if hint.loaded.len() == index.get(tip).slots.len() {
            self.0.remove(&tip);
            index.release(tip);
        }
    }

    pub fn expire(&mut self, index: &mut Index, now: Duration) {
        for (tip, _) in self.0.extract_if(|_, hint| hint.expires <= now) {
            index.release(tip);
        }
    }
}
