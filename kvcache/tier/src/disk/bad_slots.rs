//! Distinguishes one damaged slot from a disk on which all reads fail for a while.

use std::collections::BTreeMap;

use super::catalog::Slot;

#[derive(Debug, Default)]
pub struct BadSlots {
    good_reads: u64,
    failures: BTreeMap<Slot, Failure>,
}

/// A slot's last failed read.
#[derive(Clone, Copy, Debug)]
struct Failure {
    good_reads: u64,
    /// Whether another slot was read successfully between this failure and the one before it.
    others_worked: bool,
}

impl BadSlots {
    pub fn note_success(&mut self, slot: Slot) {
        self.good_reads += 1;
        self.failures.remove(&slot);
    }

    /// Returns whether the slot is damaged: it failed three times, with good reads in between.
    pub fn note_failure(&mut self, slot: Slot) -> bool {
        let (last, good_reads) = (self.failures.remove(&slot), self.good_reads);
        let others_worked = last.is_some_and(|last| last.good_reads < good_reads);
        let is_damaged = others_worked && last.is_some_and(|last| last.others_worked);
        if !is_damaged {
            self.failures.insert(slot, Failure { good_reads, others_worked });
        }
        is_damaged
    }
}
