//! The blocks that may be evicted, in the order of each policy.

use std::collections::BTreeSet;

use crate::Policy;
use crate::eviction::{Rank, Ranking, Score};
use crate::ids::BlockId;
use crate::ids::NamespaceId;

#[derive(Debug)]
pub(crate) struct Candidates {
    policy: Policy,
    by_recency: BTreeSet<(u64, BlockId)>,
    by_score: Ranking,
    /// New candidates are scored only when a victim is needed, since most are referenced again
    /// first.
    unranked: BTreeSet<BlockId>,
    /// This order is kept only once a quota needs it.
    by_namespace: Option<BTreeSet<(NamespaceId, u64, BlockId)>>,
}

impl Candidates {
    pub fn new(policy: Policy) -> Self {
        let (by_recency, by_score, unranked) = Default::default();
        Self { policy, by_recency, by_score, unranked, by_namespace: None }
    }

    pub fn insert(&mut self, id: BlockId, namespace: NamespaceId, last_used: u64) {
        if let Some(own) = &mut self.by_namespace {
            own.insert((namespace, last_used, id));
        }
        self.by_recency.insert((last_used, id));
        if self.policy == Policy::Learned {
            self.unranked.insert(id);
        }
    }

    pub fn remove(&mut self, id: BlockId, namespace: NamespaceId, last_used: u64) {
        if let Some(own) = &mut self.by_namespace {
            own.remove(&(namespace, last_used, id));
        }
        self.by_recency.remove(&(last_used, id));
        if !self.unranked.remove(&id) {
            self.by_score.remove(id);
        }
    }

    pub fn sort_by_namespace(&mut self, namespace_of: impl Fn(BlockId) -> NamespaceId) {
        let entries = self.by_recency.iter().map(|&(used, id)| (namespace_of(id), used, id));
        self.by_namespace.get_or_insert_with(|| entries.collect());
    }

    /// The last use and the id of the namespace's least recently used block.
    pub fn oldest_of(&self, namespace: NamespaceId) -> Option<(u64, BlockId)> {
        let own = (namespace, 0, 0)..=(namespace, u64::MAX, BlockId::MAX);
        self.by_namespace.as_ref()?.range(own).next().map(|&(_, used, id)| (used, id))
    }

    /// Ranks the new candidates, and ranks this many `others` again.
    pub fn rank(&mut self, others: usize, rank_of: impl Fn(BlockId) -> Rank) {
        self.by_score.refresh(others, &rank_of);
        while let Some(id) = self.unranked.pop_first() {
            self.by_score.set(id, rank_of(id));
        }
    }

    /// The next block to evict, of those that are ranked. Under LRU every score is zero.
    pub fn first(&self, order: Policy) -> Option<(Score, BlockId)> {
        match order {
            Policy::Learned => self.by_score.lowest().map(|(rank, id)| (rank.score, id)),
            Policy::Lru => self.by_recency.first().map(|&(_, id)| (Score::default(), id)),
        }
    }
}
