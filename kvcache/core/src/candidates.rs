//! The blocks that may be evicted, in each order that eviction needs.

use std::collections::{BTreeMap, BTreeSet};

use crate::Policy;
use crate::eviction::{Rank, Ranking, Score};
use crate::ids::{BlockId, EngineId, NamespaceId};

/// After a takeover every candidate is unranked, and one call must not pay for them all.
const RANKED_AT_ONCE: usize = 1024;

/// What decides a block's place in the orders. None of it may change while it is a candidate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: BlockId,
    pub namespace: NamespaceId,
    pub engine: EngineId,
    pub last_used: u64,
}

#[derive(Debug)]
pub(crate) struct Candidates {
    policy: Policy,
    by_recency: BTreeSet<(u64, BlockId)>,
    by_namespace: BTreeSet<(NamespaceId, u64, BlockId)>,
    by_score: Ranking,
    /// New candidates are scored only when a victim is needed, since most are referenced again
    /// first.
    unranked: BTreeSet<BlockId>,
    /// For each known engine, the candidates that it has too, by recency.
    duplicates: BTreeMap<EngineId, BTreeSet<(u64, BlockId)>>,
}

impl Candidates {
    pub fn new(policy: Policy) -> Self {
        let (by_recency, by_namespace, by_score, unranked, duplicates) = Default::default();
        Self { policy, by_recency, by_namespace, by_score, unranked, duplicates }
    }

    pub fn insert(&mut self, Candidate { id, namespace, engine, last_used }: Candidate) {
        self.by_recency.insert((last_used, id));
        self.by_namespace.insert((namespace, last_used, id));
        if let Some(own) = self.duplicates.get_mut(&engine) {
            own.insert((last_used, id));
        }
        if self.policy == Policy::Learned {
            self.unranked.insert(id);
        }
    }

    pub fn remove(&mut self, Candidate { id, namespace, engine, last_used }: Candidate) {
        self.by_recency.remove(&(last_used, id));
        self.by_namespace.remove(&(namespace, last_used, id));
        if let Some(own) = self.duplicates.get_mut(&engine) {
            own.remove(&(last_used, id));
        }
        if !self.unranked.remove(&id) {
            self.by_score.remove(id);
        }
    }

    pub fn add_engine(&mut self, engine: EngineId) {
        self.duplicates.entry(engine).or_default();
    }

    /// The blocks that name this engine are ordinary candidates from now on.
    pub fn remove_engine(&mut self, engine: EngineId) {
        self.duplicates.remove(&engine);
    }

    pub fn has_engine(&self, engine: EngineId) -> bool {
        self.duplicates.contains_key(&engine)
    }

    /// The least recently used block that an engine has too, of those that pass `test`.
    pub fn oldest_duplicate(&self, test: impl Fn(BlockId) -> bool) -> Option<BlockId> {
        let each = self.duplicates.values().filter_map(|own| own.iter().find(|(_, id)| test(*id)));
        each.min().map(|&(_, id)| id)
    }

    /// The last use and the id of the namespace's least recently used block.
    pub fn oldest_of(&self, namespace: NamespaceId) -> Option<(u64, BlockId)> {
        let own = (namespace, 0, 0)..=(namespace, u64::MAX, BlockId::MAX);
        self.by_namespace.range(own).next().map(|&(_, used, id)| (used, id))
    }

    /// Ranks new candidates, and ranks this many `others` again.
    pub fn rank(&mut self, others: usize, rank_of: impl Fn(BlockId) -> Rank) {
        self.by_score.refresh(others, &rank_of);
        self.by_score.refresh_protected(RANKED_AT_ONCE, &rank_of);
        for id in std::iter::from_fn(|| self.unranked.pop_first()).take(RANKED_AT_ONCE) {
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
