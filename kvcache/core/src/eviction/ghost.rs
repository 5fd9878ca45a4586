//! A ghost cache: a simulated pool that holds no data, and only counts the blocks that it would
//! hold of each history node. It shows what another policy, or another size of pool, would hit.

use super::history::{History, NodeIndex, RadixNode};
use super::ranking::{Rank, Ranking};

/// After the pool has shrunk, a ghost cache follows it over many lookups.
const EVICTED_AT_ONCE: usize = 128;

/// What the ghost cache holds of one node.
#[derive(Clone, Copy, Debug, Default)]
struct Cached {
    /// How many of the node's blocks are cached, counted from its start.
    blocks: u32,
    /// How many of the node's children have a cached block.
    children: u32,
}

#[derive(Debug, Default)]
pub(super) struct GhostCache {
    /// Indexed by `NodeIndex`.
    cached: Vec<Cached>,
    /// The nodes that can be evicted: those with cached blocks and no cached child.
    leaves: Ranking,
    blocks: usize,
}

impl GhostCache {
    /// Caches every block on `path`, and returns how many of them were hits.
    pub fn access(&mut self, history: &History, path: &[NodeIndex]) -> usize {
        path.iter().map(|&id| self.fill(history, id)).sum()
    }

    /// Caches the `added` blocks that a node has just gained, if every block before them is cached.
    pub fn grow(
        &mut self,
        history: &History,
        id: NodeIndex,
        added: usize,
        rank_of: impl Fn(NodeIndex) -> Rank,
    ) {
        let cached = self.cached(id).blocks as usize;
        let has_all = |parent| self.cached(parent).blocks as usize == history[parent].len();
        if cached + added == history[id].len() && history[id].parent.is_none_or(has_all) {
            self.fill(history, id);
            if cached == 0 {
                self.mark_evictable(id, rank_of);
            }
        }
    }

    /// Makes a cached node a candidate for eviction, unless one of its children is cached.
    pub fn mark_evictable(&mut self, id: NodeIndex, rank_of: impl Fn(NodeIndex) -> Rank) {
        if self.cached(id).children == 0 {
            self.leaves.set(id, rank_of(id));
        }
    }

    pub fn refresh(&mut self, count: usize, rank_of: impl Fn(NodeIndex) -> Rank) {
        self.leaves.refresh(count, rank_of);
    }

    /// Evicts from the ends of the lowest-ranked leaves towards a size of `blocks`.
    pub fn evict_to(
        &mut self,
        history: &History,
        blocks: usize,
        rank_of: impl Fn(NodeIndex) -> Rank,
    ) {
        for _ in 0..EVICTED_AT_ONCE {
            let Some((_, id)) = self.leaves.lowest().filter(|_| self.blocks > blocks) else {
                return;
            };
            let excess = self.blocks - blocks;
            if excess < self.cached(id).blocks as usize {
                self.cached(id).blocks -= excess as u32;
                self.blocks = blocks;
            } else {
                self.remove(id, &history[id], &rank_of);
            }
        }
    }

    /// Mirrors [`History::split`].
    pub fn split(&mut self, head: NodeIndex, tail: NodeIndex, head_len: usize) {
        let blocks = self.cached(tail).blocks.min(head_len as u32);
        self.cached(tail).blocks -= blocks;
        let children = u32::from(self.cached(tail).blocks > 0);
        *self.cached(head) = Cached { blocks, children };
        if children == 0 {
            self.leaves.remove(tail);
        }
    }

    /// Mirrors [`History::merge`]. Both nodes must be fully cached.
    pub fn merge(&mut self, head: NodeIndex, tail: NodeIndex) {
        self.cached(tail).blocks += std::mem::take(self.cached(head)).blocks;
    }

    /// Evicts a whole node, which must have no cached child.
    pub fn remove(&mut self, id: NodeIndex, leaf: &RadixNode, rank_of: impl Fn(NodeIndex) -> Rank) {
        let blocks = std::mem::take(self.cached(id)).blocks as usize;
        if blocks > 0 {
            self.blocks -= blocks;
            self.leaves.remove(id);
            if let Some(parent) = leaf.parent {
                self.cached(parent).children -= 1;
                self.mark_evictable(parent, rank_of);
            }
        }
    }

    /// Caches a whole node, and returns how many of its blocks were cached before.
    fn fill(&mut self, history: &History, id: NodeIndex) -> usize {
        let node = &history[id];
        let before = std::mem::replace(&mut self.cached(id).blocks, node.len() as u32) as usize;
        self.blocks += node.len() - before;
        if let Some(parent) = node.parent.filter(|_| before == 0) {
            self.cached(parent).children += 1;
            self.leaves.remove(parent);
        }
        before
    }

    fn cached(&mut self, id: NodeIndex) -> &mut Cached {
        if self.cached.len() <= id as usize {
            self.cached.resize(id as usize + 1, Cached::default());
        }
        &mut self.cached[id as usize]
    }
}
