//! Splits a large hash table into many small ones.
//!
//! Nothing is served while a table is rehashed, and small tables keep that pause short. The tables
//! get unequal shares of the entries, since equal ones would all have to grow at the same moment.

use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, HashMap};

pub const TABLES: usize = 256;

/// The middle bits choose the table, since the table itself uses the lowest and the highest.
pub fn table_of(hash: u64) -> usize {
    const ONE: u64 = 1 << 16;
    // The curve (4x - x²) / 3 is twice as steep at 0 as at 1, so the last table gets twice the
    // share of the first.
    let x = (hash >> 32) % ONE;
    (x * (4 * ONE - x) * TABLES as u64 / (3 * ONE * ONE)) as usize
}

/// Enough room in one table for its share of this many `entries`.
pub fn capacity_of(table: usize, entries: usize) -> usize {
    let slope = 2.0 / 3.0 * (4.0 - 3.0 * table as f64 / TABLES as f64).sqrt();
    (1.125 * (entries / TABLES) as f64 / slope) as usize
}

/// A hash map that is split in this way.
#[derive(Debug)]
pub struct SplitMap<K, V> {
    tables: Vec<HashMap<K, V>>,
    hasher: DefaultHashBuilder,
}

impl<K, V> Default for SplitMap<K, V> {
    fn default() -> Self {
        let tables = std::iter::repeat_with(HashMap::default).take(TABLES).collect();
        Self { tables, hasher: DefaultHashBuilder::default() }
    }
}

impl<K: Hash + Eq, V> SplitMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.tables[self.table(key)].get(key)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let table = self.table(&key);
        self.tables[table].insert(key, value)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let table = self.table(key);
        self.tables[table].remove(key)
    }

    pub fn count(&self) -> usize {
        self.tables.iter().map(HashMap::len).sum()
    }

    fn table(&self, key: &K) -> usize {
        table_of(self.hasher.hash_one(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_span_a_doubling_and_fit_their_capacities() {
        let mut shares = [0; TABLES];
        (0..1u64 << 16).for_each(|bits| shares[table_of(bits << 32)] += 1);
        assert!((1.95..2.05).contains(&(shares[TABLES - 1] as f64 / shares[0] as f64)));
        for (table, share) in shares.into_iter().enumerate() {
            assert!((share..share * 5 / 4).contains(&capacity_of(table, 1 << 16)), "{table}");
        }
    }
}
