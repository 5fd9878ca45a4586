//! The state that the disk's readers share with its writer thread.

use parking_lot::Mutex;

use super::bad_slots::BadSlots;
use super::breaker::Breaker;
use super::catalog::Catalog;
use super::settings::Settings;
use crate::compression::Compressor;

#[derive(Debug)]
pub struct Shared {
    pub catalog: Mutex<Catalog>,
    pub capacity: u64,
    /// The smaller size that the tier keeps to while the file system has no room for more.
    pub reduced_capacity: Mutex<Option<u64>>,
    /// Reads and writes have a breaker each, since a disk that takes no writes can still be read.
    pub reads: Breaker,
    pub writes: Breaker,
    pub bad_slots: Mutex<BadSlots>,
    pub compressor: Compressor,
}

impl Shared {
    pub fn new(catalog: Catalog, settings: &Settings) -> Self {
        let (reduced_capacity, reads, writes, bad_slots) = Default::default();
        let (catalog, capacity) = (Mutex::new(catalog), settings.size.0);
        let compressor = Compressor::new(settings.compression);
        Self { catalog, capacity, reduced_capacity, reads, writes, bad_slots, compressor }
    }
}
