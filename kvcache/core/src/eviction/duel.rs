//! Runs LRU and the learned policy on a ghost cache each, to see which hits more at one size of
//! pool.

use super::Policy;
use super::ghost::GhostCache;
use super::hazard::HazardModel;
use super::history::{History, NodeIndex, RadixNode};
use super::ranking::{Rank, Score};

/// The lead decays, so that the duel follows a changing workload. Its time constant is the time
/// that LRU takes to miss this many times the pool's capacity.
const DECAY_POOLS: f32 = 2.0;
/// The time constant is at least this many prompts, however small the pool is.
const DECAY_PROMPTS_MIN: f32 = 64.0;
/// Scores change with age, so each prompt recomputes this many.
const RANKS_REFRESHED: usize = 8;

/// What a pool of another size would have hit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SizeEstimate {
    /// The simulated pool's size, as a multiple of the real pool's.
    pub scale: f64,
    pub looked_up_blocks: u64,
    pub hit_blocks: u64,
}

/// Borrows what is needed to rank a node, so that the duels can be changed meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Ranker<'a> {
    pub history: &'a History,
    pub hazard: &'a HazardModel,
    pub now: u64,
}

impl Ranker<'_> {
    pub fn rank(self, policy: Policy, id: NodeIndex) -> Rank {
        let (node, last_used) = (&self.history[id], self.history[id].last_used());
        let score = match policy {
            Policy::Learned => self.hazard.score(&node.features.values(), self.now - last_used),
            Policy::Lru => Score::default(),
        };
        Rank { score, last_used }
    }
}

#[derive(Debug)]
pub(super) struct Duel {
    /// LRU's ghost cache, and then the learned policy's if that policy is enabled.
    ghosts: Vec<(Policy, GhostCache)>,
    /// The learned policy's recent hits minus LRU's, in blocks.
    lead: f32,
    pub estimate: SizeEstimate,
}

impl Duel {
    pub fn new(policy: Policy, scale: f64) -> Self {
        let mut policies = vec![Policy::Lru, policy];
        policies.dedup();
        Self {
            ghosts: policies.into_iter().map(|policy| (policy, GhostCache::default())).collect(),
            lead: 0.0,
            estimate: SizeEstimate { scale, looked_up_blocks: 0, hit_blocks: 0 },
        }
    }

    pub fn leader(&self) -> Policy {
        if self.lead > 0.0 { Policy::Learned } else { Policy::Lru }
    }

    /// Looks up and stores a prompt that has `blocks` blocks, in the nodes on `path`.
    pub fn access(&mut self, history: &History, path: &[NodeIndex], blocks: usize, pool: usize) {
        let mut hits = self.ghosts.iter_mut().map(|(_, ghost)| ghost.access(history, path));
        let lru = hits.next().unwrap_or_default();
        let learned = hits.next().unwrap_or(lru);
        let hit = if self.leader() == Policy::Learned { learned } else { lru };
        self.estimate.looked_up_blocks += blocks as u64;
        self.estimate.hit_blocks += hit as u64;
        let pools_missed = (blocks - lru) as f32 / self.capacity(pool).max(1) as f32;
        let decay = (pools_missed / DECAY_POOLS).min(1.0 / DECAY_PROMPTS_MIN);
        self.lead = self.lead * (1.0 - decay) + learned as f32 - lru as f32;
    }

    /// Shrinks each ghost cache to its capacity, after a prompt that ended in the node `last`.
    pub fn evict(&mut self, ranker: Ranker<'_>, last: NodeIndex, pool: usize) {
        let capacity = self.capacity(pool);
        for (policy, ghost) in &mut self.ghosts {
            let rank_of = |id| ranker.rank(*policy, id);
            ghost.mark_evictable(last, rank_of);
            if *policy == Policy::Learned {
                ghost.refresh(RANKS_REFRESHED, rank_of);
            }
            ghost.evict_to(ranker.history, capacity, rank_of);
        }
    }

    pub fn grow(&mut self, ranker: Ranker<'_>, id: NodeIndex, added: usize) {
        for (policy, ghost) in &mut self.ghosts {
            ghost.grow(ranker.history, id, added, |id| ranker.rank(*policy, id));
        }
    }

    pub fn split(&mut self, head: NodeIndex, tail: NodeIndex, head_len: usize) {
        self.ghosts.iter_mut().for_each(|(_, ghost)| ghost.split(head, tail, head_len));
    }

    pub fn merge(&mut self, head: NodeIndex, tail: NodeIndex) {
        self.ghosts.iter_mut().for_each(|(_, ghost)| ghost.merge(head, tail));
    }

    pub fn remove(&mut self, ranker: Ranker<'_>, id: NodeIndex, leaf: &RadixNode) {
        for (policy, ghost) in &mut self.ghosts {
            ghost.remove(id, leaf, |id| ranker.rank(*policy, id));
        }
    }

    fn capacity(&self, pool: usize) -> usize {
        (pool as f64 * self.estimate.scale) as usize
    }
}
