//! Splits a large hash table into many small ones.
//!
//! Nothing is served while a table is rehashed, and small tables keep that pause short.

pub const TABLES: usize = 256;

/// The middle bits choose the table, since the table itself uses the lowest and the highest.
pub fn table_of(hash: u64) -> usize {
    (hash >> 40) as usize % TABLES
}
