//! The cache's record of which blocks a lower tier has, so that a lookup need not ask that tier.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::ids::TierId;
use crate::key::Key;
use crate::namespace::Namespace;
use crate::tables::{TABLES, capacity_of, table_of};

/// Stands for a block in a [`Listing`], in a quarter of the memory of its key.
///
/// A collision is very unlikely, and would only cost a miss, since a tier reads by the whole key.
/// Fingerprints differ from one process to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Namespace {
    pub fn fingerprint(&self, key: &Key) -> Fingerprint {
        static HASHER: LazyLock<DefaultHashBuilder> = LazyLock::new(DefaultHashBuilder::default);
        // Integers hash several times faster than slices, and a lookup does this for every key.
        let words = |key: &Key| {
            let halves = key.as_chunks().0;
            (u128::from_ne_bytes(halves[0]), u128::from_ne_bytes(halves[1]))
        };
        Fingerprint(HASHER.hash_one((words(&self.digest), words(key), self.block_bytes())))
    }
}

/// The blocks that one tier has.
#[derive(Debug)]
pub struct Listing(Vec<HashTable<u64>>);

impl Default for Listing {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl Listing {
    pub fn with_capacity(blocks: usize) -> Self {
        Self(
            (0..TABLES).map(|table| HashTable::with_capacity(capacity_of(table, blocks))).collect(),
        )
    }

    pub fn contains(&self, Fingerprint(hash): Fingerprint) -> bool {
        self.0[table_of(hash)].find(hash, |&other| other == hash).is_some()
    }

    /// Adds a block that is not listed yet.
    pub fn insert(&mut self, Fingerprint(hash): Fingerprint) {
        self.0[table_of(hash)].insert_unique(hash, hash, |&other| other);
    }

    pub fn remove(&mut self, Fingerprint(hash): Fingerprint) {
        if let Ok(entry) = self.0[table_of(hash)].find_entry(hash, |&other| other == hash) {
            entry.remove();
        }
    }
}

/// A set of lower tiers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierSet(u8);

impl TierSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    pub fn with(self, tier: TierId) -> Self {
        Self(self.0 | 1 << tier)
    }

    pub fn contains(self, tier: TierId) -> bool {
        self.0 >> tier & 1 == 1
    }
}

impl FromIterator<TierId> for TierSet {
    fn from_iter<I: IntoIterator<Item = TierId>>(tiers: I) -> Self {
        tiers.into_iter().fold(Self::NONE, Self::with)
    }
}
