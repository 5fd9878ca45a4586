//! Both policies side by side at one size of pool, to see which is ahead and what it would hit.

use super::Policy;
use super::hazard::Hazard;
use super::history::{History, Stretch, StretchId};
use super::ranking::{Rank, Worth};
use super::shadow::Shadow;

/// A lead fades as this many pools' worth of blocks are missed, but never within so few prompts.
const MEMORY_IN_POOLS: f32 = 2.0;
const MEMORY_IN_PROMPTS: f32 = 64.0;
const RANKS_REFRESHED: usize = 8;

/// What a pool of another size would have hit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SizeEstimate {
    /// Its size over the real pool's.
    pub scale: f64,
    pub looked_up_blocks: u64,
    pub hit_blocks: u64,
}

/// What it takes to rank a stretch.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub history: &'a History,
    pub hazard: &'a Hazard,
    pub now: u64,
}

impl Judge<'_> {
    pub fn rank(self, policy: Policy, id: StretchId) -> Rank {
        let (stretch, used) = (&self.history[id], self.history[id].used());
        let worth = match policy {
            Policy::Learned => self.hazard.worth(&stretch.habits.traits(), self.now - used),
            Policy::Lru => Worth::default(),
        };
        Rank { worth, used }
    }
}

#[derive(Debug)]
pub(super) struct Trial {
    /// LRU first.
    shadows: Vec<(Policy, Shadow)>,
    /// Blocks that the learned order has lately hit, less those that LRU has.
    lead: f32,
    pub estimate: SizeEstimate,
}

impl Trial {
    pub fn new(policy: Policy, scale: f64) -> Self {
        let mut policies = vec![Policy::Lru, policy];
        policies.dedup();
        Self {
            shadows: policies.into_iter().map(|policy| (policy, Shadow::default())).collect(),
            lead: 0.0,
            estimate: SizeEstimate { scale, looked_up_blocks: 0, hit_blocks: 0 },
        }
    }

    pub fn leader(&self) -> Policy {
        if self.lead > 0.0 { Policy::Learned } else { Policy::Lru }
    }

    /// Looks up and stores a prompt of `blocks`, whose stretches are `path`.
    pub fn serve(&mut self, history: &History, path: &[StretchId], blocks: usize, pool: usize) {
        let mut hits = self.shadows.iter_mut().map(|(_, shadow)| shadow.serve(history, path));
        let lru = hits.next().unwrap_or_default();
        let learned = hits.next().unwrap_or(lru);
        let hit = if self.leader() == Policy::Learned { learned } else { lru };
        self.estimate.looked_up_blocks += blocks as u64;
        self.estimate.hit_blocks += hit as u64;
        let pools_missed = (blocks - lru) as f32 / self.capacity(pool).max(1) as f32;
        let fade = (pools_missed / MEMORY_IN_POOLS).min(1.0 / MEMORY_IN_PROMPTS);
        self.lead = self.lead * (1.0 - fade) + learned as f32 - lru as f32;
    }

    /// Evicts, after a prompt that ended in `tip`.
    pub fn settle(&mut self, judge: Judge<'_>, tip: StretchId, pool: usize) {
        let capacity = self.capacity(pool);
        for (policy, shadow) in &mut self.shadows {
            let rank_of = |id| judge.rank(*policy, id);
            shadow.offer(tip, rank_of);
            if *policy == Policy::Learned {
                shadow.refresh(RANKS_REFRESHED, rank_of);
            }
            shadow.trim(judge.history, capacity, rank_of);
        }
    }

    pub fn grow(&mut self, judge: Judge<'_>, id: StretchId, added: usize) {
        for (policy, shadow) in &mut self.shadows {
            shadow.grow(judge.history, id, added, |id| judge.rank(*policy, id));
        }
    }

    pub fn split(&mut self, head: StretchId, tail: StretchId, head_len: usize) {
        self.shadows.iter_mut().for_each(|(_, shadow)| shadow.split(head, tail, head_len));
    }

    pub fn join(&mut self, head: StretchId, tail: StretchId) {
        self.shadows.iter_mut().for_each(|(_, shadow)| shadow.join(head, tail));
    }

    pub fn forget(&mut self, judge: Judge<'_>, id: StretchId, leaf: &Stretch) {
        for (policy, shadow) in &mut self.shadows {
            shadow.forget(id, leaf, |id| judge.rank(*policy, id));
        }
    }

    fn capacity(&self, pool: usize) -> usize {
        (pool as f64 * self.estimate.scale) as usize
    }
}
