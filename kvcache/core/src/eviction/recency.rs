//! Counts the history's blocks by their last use, which gives a prompt's reuse distance.

use std::collections::BTreeMap;

/// Each level sums this many bits' worth of the entries below it, so a count reads few entries.
const BITS_PER_LEVEL: usize = 8;
const LEVELS: usize = 3;

#[derive(Debug, Default)]
pub(super) struct Recency([BTreeMap<u64, usize>; LEVELS]);

impl Recency {
    pub fn add(&mut self, tick: u64, blocks: usize) {
        for (level, counts) in self.0.iter_mut().enumerate() {
            *counts.entry(period(tick, level)).or_default() += blocks;
        }
    }

    pub fn remove(&mut self, tick: u64, blocks: usize) {
        for (level, counts) in self.0.iter_mut().enumerate() {
            let count = counts.entry(period(tick, level)).or_default();
            *count -= blocks;
            if *count == 0 {
                counts.remove(&period(tick, level));
            }
        }
    }

    /// The blocks that were last used at `tick` or later.
    pub fn used_since(&self, tick: u64) -> usize {
        let of_level = |(level, counts): (usize, &BTreeMap<u64, usize>)| -> usize {
            // A level counts up to the end of the next level's period, which then takes over.
            let own = period(tick, level);
            let last =
                if level + 1 == LEVELS { u64::MAX } else { own | ((1 << BITS_PER_LEVEL) - 1) };
            let later = counts.range(own..=last).filter(|&(&at, _)| level == 0 || at > own);
            later.map(|(_, blocks)| blocks).sum()
        };
        self.0.iter().enumerate().map(of_level).sum()
    }
}

fn period(tick: u64, level: usize) -> u64 {
    tick >> (level * BITS_PER_LEVEL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_as_a_plain_list_does() {
        let (mut recency, mut random) = (Recency::default(), fastrand::Rng::with_seed(0));
        let mut uses: Vec<_> =
            (0..2000).map(|_| (random.u64(..1 << 18), random.usize(1..9))).collect();
        uses.iter().for_each(|&(tick, blocks)| recency.add(tick, blocks));
        uses.drain(..500).for_each(|(tick, blocks)| recency.remove(tick, blocks));
        for since in uses.iter().map(|&(tick, _)| tick).chain([0, 256, 1 << 16, 1 << 18]) {
            let expected = uses.iter().filter(|(tick, _)| *tick >= since).map(|(_, blocks)| blocks);
            assert_eq!(recency.used_since(since), expected.sum::<usize>());
        }
    }
}
