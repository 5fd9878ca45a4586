//! Tells a slot that cannot be read from a disk that cannot be read for now.

use std::collections::BTreeMap;

use super::catalog::Slot;

#[derive(Debug, Default)]
pub struct Suspects {
    good_reads: u64,
    /// The count of good reads when each last failed, and whether that had risen the time before.
    failed: BTreeMap<Slot, (u64, bool)>,
}

impl Suspects {
    pub fn note_read(&mut self, slot: Slot) {
        self.good_reads += 1;
        self.failed.remove(&slot);
    }

    /// Records a failure. Returns whether it is the third in a row, with others read in between.
    pub fn is_bad(&mut self, slot: Slot) -> bool {
        let last = self.failed.remove(&slot);
        let others_work = last.is_some_and(|(good_reads, _)| good_reads < self.good_reads);
        let is_bad = others_work && last.is_some_and(|(_, worked_before)| worked_before);
        if !is_bad {
            self.failed.insert(slot, (self.good_reads, others_work));
        }
        is_bad
    }
}
