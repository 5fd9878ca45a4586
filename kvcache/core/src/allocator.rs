//! Hands out pool space.
//!
//! A slot is normally one extent. When no hole is large enough it is pieced together from
//! several, so models with different block sizes share the pool without stranding memory, and
//! eviction never has to pick a victim by its address.

use smallvec::SmallVec;

use crate::extent::Extent;
use crate::holes::Holes;

/// Slots start on a cache line, which non-temporal stores need to run at full speed.
const SLOT_ALIGN: u32 = 64;
/// Bounds both a block's bookkeeping and how finely the pool can fragment.
const SLOT_EXTENTS_MAX: usize = 16;

/// The space of one shard of one block.
pub(crate) type Slot = SmallVec<[Extent; 1]>;

/// Adds a slot's first `bytes` to a run of extents. Its last extent may end in padding.
pub(crate) fn append_slot(extents: &mut Vec<Extent>, slot: &[Extent], mut bytes: u32) {
    for &extent in slot {
        let extent = Extent { len: extent.len.min(bytes), ..extent };
        bytes -= extent.len;
        match extents.last_mut() {
            Some(last) if last.is_followed_by(extent) => last.len += extent.len,
            _ => extents.push(extent),
        }
    }
}

/// The pool space that `bytes` of data take up.
pub(crate) fn slot_bytes(bytes: u32) -> u32 {
    bytes.next_multiple_of(SLOT_ALIGN)
}

#[derive(Debug, Default)]
pub(crate) struct Allocator {
    holes: Holes,
    /// The hole that changed last. A run of blocks keeps changing it, so it is kept out of the
    /// sorted sets of holes, where each change would cost a removal and an insertion.
    recent_hole: Option<Extent>,
    /// The slot size for which `recent_hole` is the best fit, for as long as such a slot fits in
    /// it.
    recent_hole_fits: Option<u32>,
    /// Segments that are being emptied. What is freed there is not handed out again.
    closed: Vec<u32>,
    total_bytes: u64,
    free_bytes: u64,
}

impl Allocator {
    pub fn add_segment(&mut self, segment: u32, len: u32) {
        let len = len - len % SLOT_ALIGN;
        if len > 0 {
            self.free(&[Extent { segment, offset: 0, len }]);
        }
        self.total_bytes += u64::from(len);
    }

    /// Takes a segment of `len` bytes out of use.
    pub fn close_segment(&mut self, segment: u32, len: u32) {
        self.index_recent_hole();
        self.free_bytes -= self.holes.remove_segment(segment);
        self.total_bytes -= u64::from(len - len % SLOT_ALIGN);
        self.closed.push(segment);
    }

    pub fn is_closed(&self, segment: u32) -> bool {
        self.closed.contains(&segment)
    }

    /// Marks extents, sorted by address, as used in an empty allocator. Returns `None` if they
    /// overlap or pass the end of a segment. Those in another allocator's segments are ignored.
    pub fn occupy(&mut self, used: &[Extent]) -> Option<()> {
        self.index_recent_hole();
        self.free_bytes = 0;
        for Extent { segment, len, .. } in std::mem::take(&mut self.holes).in_order() {
            let own = used[used.partition_point(|extent| extent.segment < segment)..].iter();
            let end = Extent { segment, offset: len, len: 0 };
            let mut offset = 0;
            for next in own.take_while(|extent| extent.segment == segment).chain([&end]) {
                match next.offset.checked_sub(offset)? {
                    0 => {}
                    len => self.free(&[Extent { segment, offset, len }]),
                }
                offset = next.offset.checked_add(next.len)?;
            }
        }
        Some(())
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub fn allocate(&mut self, bytes: u32) -> Option<Slot> {
        let mut missing = slot_bytes(bytes);
        let is_best = self.recent_hole_fits == Some(missing);
        if let Some(hole) = self.recent_hole.take_if(|hole| is_best && hole.len >= missing) {
            return Some(Slot::from([self.carve(hole, missing)]));
        }
        self.index_recent_hole();
        let mut largest_holes = self.holes.largest_first().take(SLOT_EXTENTS_MAX);
        let mut reachable = 0;
        while reachable < u64::from(missing) {
            reachable += u64::from(largest_holes.next()?.len);
        }
        drop(largest_holes);

        let mut slot = Slot::new();
        while missing > 0 {
            let hole = self.holes.best_fit(missing).or(self.holes.largest_first().next())?;
            self.holes.remove(hole);
            slot.push(self.carve(hole, hole.len.min(missing)));
            missing -= hole.len.min(missing);
        }
        Some(slot)
    }

    pub fn free(&mut self, slot: &[Extent]) {
        for &extent in slot {
            if self.closed.contains(&extent.segment) {
                continue;
            }
            let joined = self.recent_hole.and_then(|hole| hole.joined(extent));
            if joined.is_none() {
                self.index_recent_hole();
            }
            (self.recent_hole, self.recent_hole_fits) = (joined.or(Some(extent)), None);
            self.free_bytes += u64::from(extent.len);
        }
    }

    /// Takes the start of a hole that is not in the sorted sets, and makes the rest the recent
    /// hole.
    fn carve(&mut self, hole: Extent, len: u32) -> Extent {
        let rest = Extent { offset: hole.offset + len, len: hole.len - len, ..hole };
        (self.recent_hole, self.recent_hole_fits) =
            (Some(rest).filter(|rest| rest.len > 0), Some(len));
        self.free_bytes -= u64::from(len);
        Extent { len, ..hole }
    }

    /// Puts the recent hole into the sorted sets, joined with its neighbours.
    fn index_recent_hole(&mut self) {
        self.recent_hole.take().into_iter().for_each(|hole| self.holes.insert(hole));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SEGMENT_LINES: usize = 100;

    /// The model: one flag for each cache line of each segment.
    struct Lines([[bool; SEGMENT_LINES]; 3]);

    impl Lines {
        fn set(&mut self, slot: &Slot, used: bool) {
            for extent in slot {
                assert_eq!((extent.offset % SLOT_ALIGN, extent.len % SLOT_ALIGN), (0, 0));
                let lines = extent.offset / SLOT_ALIGN..(extent.offset + extent.len) / SLOT_ALIGN;
                for line in lines {
                    let flag = &mut self.0[extent.segment as usize][line as usize];
                    assert_ne!(*flag, used, "two slots overlap");
                    *flag = used;
                }
            }
        }

        fn holes_largest_first(&self) -> Vec<u32> {
            let holes = self.0.iter().flat_map(|segment| segment.split(|&used| used));
            let mut lens: Vec<u32> = holes.map(|hole| hole.len() as u32 * SLOT_ALIGN).collect();
            lens.sort_unstable_by(|a, b| b.cmp(a));
            lens
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn agrees_with_a_bitmap(
            steps in prop::collection::vec(
                (prop_oneof![9 => 1u32..130, 1 => 1u32..9000], prop::option::weighted(0.4, 0usize..999)),
                1..400,
            )
        ) {
            let mut allocator = Allocator::default();
            let mut lines = Lines([[false; SEGMENT_LINES]; 3]);
            for segment in 0..lines.0.len() as u32 {
                allocator.add_segment(segment, SEGMENT_LINES as u32 * SLOT_ALIGN);
            }
            let mut live: Vec<Slot> = Vec::new();
            for (bytes, victim) in steps {
                let reachable: u32 = lines.holes_largest_first().iter().take(SLOT_EXTENTS_MAX).sum();
                let largest = lines.holes_largest_first()[0];
                let slot = allocator.allocate(bytes);
                prop_assert_eq!(slot.is_some(), reachable >= bytes);
                if let Some(slot) = slot {
                    prop_assert_eq!(slot.iter().map(|extent| extent.len).sum::<u32>(), slot_bytes(bytes));
                    prop_assert_eq!(slot.len() == 1, largest >= bytes);
                    prop_assert!(slot.len() <= SLOT_EXTENTS_MAX);
                    lines.set(&slot, true);
                    live.push(slot);
                }
                if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                    let slot = live.swap_remove(victim % live.len());
                    lines.set(&slot, false);
                    allocator.free(&slot);
                }
                let free: u32 = lines.holes_largest_first().iter().sum();
                prop_assert_eq!(allocator.free_bytes(), u64::from(free));
            }
        }
    }
}
