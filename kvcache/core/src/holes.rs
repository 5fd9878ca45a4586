//! The free ranges of some segments, in whatever unit the caller counts.

use std::collections::{BTreeMap, BTreeSet};

use crate::extent::{Address, Extent};

#[derive(Debug, Default)]
pub struct Holes {
    by_address: BTreeMap<Address, u32>,
    by_len: BTreeSet<(u32, Address)>,
}

impl Holes {
    /// Adds a free range, joined with its neighbours.
    pub fn insert(&mut self, mut hole: Extent) {
        if hole.len == 0 {
            return;
        }
        let before = self.by_address.range(..hole.address()).next_back().map(as_extent);
        let after = self.by_address.range(hole.address()..).next().map(as_extent);
        for neighbour in [before, after].into_iter().flatten() {
            if let Some(joined) = hole.joined(neighbour) {
                self.remove(neighbour);
                hole = joined;
            }
        }
        self.by_address.insert(hole.address(), hole.len);
        self.by_len.insert((hole.len, hole.address()));
    }

    /// The smallest hole of at least this length.
    pub fn best_fit(&self, len: u32) -> Option<Extent> {
        self.by_len.range((len, (0, 0))..).next().map(|(len, address)| as_extent((address, len)))
    }

    /// Takes the start of the smallest hole that is long enough.
    pub fn take(&mut self, len: u32) -> Option<Extent> {
        let hole = self.best_fit(len)?;
        self.remove(hole);
        self.insert(Extent { offset: hole.offset + len, len: hole.len - len, ..hole });
        Some(Extent { len, ..hole })
    }

    /// Removes the holes of one segment, and returns their total length.
    pub fn remove_segment(&mut self, segment: u32) -> u64 {
        let holes = self.by_address.range((segment, 0)..=(segment, u32::MAX)).map(as_extent);
        let holes: Vec<_> = holes.collect();
        holes.iter().for_each(|&hole| self.remove(hole));
        holes.iter().map(|hole| u64::from(hole.len)).sum()
    }

    pub(crate) fn remove(&mut self, hole: Extent) {
        self.by_address.remove(&hole.address());
        self.by_len.remove(&(hole.len, hole.address()));
    }

    pub(crate) fn largest_first(&self) -> impl Iterator<Item = Extent> {
        self.by_len.iter().rev().map(|(len, address)| as_extent((address, len)))
    }

    pub(crate) fn in_order(&self) -> impl Iterator<Item = Extent> {
        self.by_address.iter().map(as_extent)
    }
}

fn as_extent((&(segment, offset), &len): (&Address, &u32)) -> Extent {
    Extent { segment, offset, len }
}
