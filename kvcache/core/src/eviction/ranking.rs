//! Candidates for eviction in order of worth, which changes as they age.

use std::collections::{BTreeMap, BTreeSet};

/// Expected hits for each tick in the pool, as the bits of a float, which sort as it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Worth(u32);

impl Worth {
    pub const MAX: Self = Self(u32::MAX);

    /// `rate` must not be negative.
    pub fn new(rate: f32) -> Self {
        Self(rate.to_bits())
    }
}

/// The lesser goes first. Of two with equal worth, that is the one used longer ago.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub worth: Worth,
    pub used: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Ranking {
    order: BTreeSet<(Rank, u32)>,
    ranks: BTreeMap<u32, Rank>,
    /// Where the last refresh stopped.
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

    /// Ranks the next few again, in turn, so that no call pays for all of them.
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
