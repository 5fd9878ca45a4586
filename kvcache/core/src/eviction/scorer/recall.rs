//! What the history remembers of a prompt, which tells why its blocks are missing.

use super::Scorer;
use crate::Key;
use crate::eviction::history::NodeIndex;

/// Both counts of blocks start at the prompt's first block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recollection {
    /// The blocks that an earlier prompt or reply had.
    pub seen_blocks: usize,
    /// Those of them that were offered to the pool, whether or not it took them.
    pub stored_blocks: usize,
    /// How many times as large a pool under LRU must be to still have all those.
    pub pool_scale: Scale,
    /// The last of those blocks has not been used since its namespace was cleared.
    pub was_cleared: bool,
}

/// A ratio of two numbers of blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scale {
    needed_blocks: usize,
    pool_blocks: usize,
}

impl Scale {
    pub fn times(self, pool_bytes: u64) -> u64 {
        (pool_bytes as f64 * self.needed_blocks as f64 / self.pool_blocks.max(1) as f64) as u64
    }
}

impl Scorer {
    /// Call it before the prompt is observed. `cleared_at` is a value of [`Self::tick`].
    pub fn recall(&self, keys: &[Key], cleared_at: Option<u64>) -> Recollection {
        let (path, shared) = self.history.match_prefix(keys);
        let blocks_in = |nodes: &[NodeIndex]| -> usize {
            let len = |id| if path.last() == Some(id) { shared } else { self.history[*id].len() };
            nodes.iter().map(len).sum()
        };
        let stored = path.iter().rposition(|&id| self.history[id].was_stored);
        let stored = &path[..stored.map_or(0, |last| last + 1)];
        let last_used = stored.last().map(|&id| self.history[id].last_used());
        Recollection {
            seen_blocks: blocks_in(&path),
            stored_blocks: blocks_in(stored),
            pool_scale: Scale {
                needed_blocks: last_used.map_or(0, |tick| self.history.blocks_used_since(tick)),
                pool_blocks: self.pool_blocks.unwrap_or(0),
            },
            was_cleared: last_used.zip(cleared_at).is_some_and(|(used, cleared)| used <= cleared),
        }
    }

    /// Notes that a tier has these leading blocks, which may have been stored before a restart.
    pub fn note_hit(&mut self, keys: &[Key]) {
        let (path, shared) = self.history.match_prefix(keys);
        let is_whole = |&(place, id): &(usize, &NodeIndex)| {
            place + 1 < path.len() || shared == self.history[*id].len()
        };
        if let Some((_, &last)) = path.iter().enumerate().rfind(is_whole) {
            self.history[last].was_stored = true;
        }
    }

    /// The present moment, on a clock that each lookup advances.
    pub fn tick(&self) -> u64 {
        self.now
    }
}
