//! A priority queue of eviction candidates, whose scores change as they age.

use std::collections::{BTreeMap, BTreeSet};

/// The hits that a block can expect for each tick that it stays in the pool.
///
/// It is stored as the bits of an `f32`, which sort as the number does when it is not negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Score(u32);

impl Score {
    pub const MAX: Self = Self(u32::MAX);
    /// This is above every predicted score.
    pub const RETAINED: Self = Self(u32::MAX - 1);

    /// `rate` must not be negative.
    pub fn new(rate: f32) -> Self {
        Self(rate.to_bits())
    }
}

/// The lowest rank is evicted first. Between equal scores, that is the least recently used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub score: Score,
    pub last_used: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Ranking {
    order: BTreeSet<(Rank, u32)>,
    ranks: BTreeMap<u32, Rank>,
    /// The id at which the next refresh starts, like the hand in the CLOCK algorithm.
    hand: u32,
}

impl Ranking {
    pub fn set(&mut self, id: u32, rank: Rank) {
        if let Some(old) = self.ranks.insert(id, rank) {
            self.order.remove(&(old, id));
        }
        self.order.insert((rank, id));
    }

    pub fn remove(&mut self, id: u32) {
        if let Some(rank) = self.ranks.remove(&id) {
            self.order.remove(&(rank, id));
        }
    }

    pub fn lowest(&self) -> Option<(Rank, u32)> {
        self.order.first().copied()
    }

    /// Ranks up to `count` ids again that had the highest score, which lasts only for a time.
    pub fn refresh_protected(&mut self, count: usize, rank_of: impl Fn(u32) -> Rank) {
        let first = (Rank { score: Score::MAX, last_used: 0 }, 0);
        for _ in 0..count {
            // The oldest loses its protection first.
            let Some(&(old, id)) = self.order.range(first..).next() else { return };
            match rank_of(id) {
                new if new == old => return,
                new => self.set(id, new),
            }
        }
    }

    /// Recomputes the ranks of the next `count` ids, round-robin, so that no one call pays for all.
    pub fn refresh(&mut self, count: usize, rank_of: impl Fn(u32) -> Rank) {
        let mut left = count.min(self.ranks.len());
        while left > 0 {
            for (&id, rank) in self.ranks.range_mut(self.hand..).take(left) {
                let new = rank_of(id);
                if new != *rank {
                    self.order.remove(&(std::mem::replace(rank, new), id));
                    self.order.insert((new, id));
                }
                (left, self.hand) = (left - 1, id.wrapping_add(1));
            }
            if left > 0 {
                self.hand = 0;
            }
        }
    }
}
