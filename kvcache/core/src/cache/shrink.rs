//! Shrinking the pool: segments are closed, and their blocks move into the others.

use super::Cache;
use crate::eviction::Worth;
use crate::index::BlockId;
use crate::{Extent, LeaseId};

const STEP_BLOCKS: usize = 4096;
const STEP_BYTES: u64 = 4 << 20;

/// One pass over the pool.
#[derive(Debug, Default)]
pub struct Relocation {
    next: usize,
    /// Blocks that could not move yet, for which another pass is needed.
    pub left: usize,
}

impl Cache {
    /// Nothing more is placed in the segment, which has `bytes`.
    pub fn close_segment(&mut self, segment: u32, bytes: u32) {
        self.allocator.close_segment(segment, bytes);
    }

    /// Moves a few blocks out of closed segments with `copy`, evicting by the policy to make room.
    /// Returns whether the pass has more steps. Leases given so far may still read the old place.
    pub fn relocate(
        &mut self,
        pass: &mut Relocation,
        mut copy: impl FnMut(&[Extent], &[Extent]),
    ) -> bool {
        let (end, mut moved) = (self.index.id_limit().min(pass.next + STEP_BLOCKS), 0);
        while pass.next < end && moved < STEP_BYTES {
            let id = pass.next as BlockId;
            pass.next += 1;
            let Some(block) = self.index.try_get(id) else { continue };
            if !block.slots.iter().any(|slot| self.allocator.is_in_closed_segment(slot)) {
                continue;
            }
            if block.writing.len() > 0 {
                pass.left += 1;
                continue;
            }
            let namespace = self.namespaces.get(block.namespace).clone();
            self.index.hold(id);
            let fits = self.can_hold(&namespace);
            if let Some(slots) = fits.then(|| self.allocate_slots(&namespace, Worth::MAX)).flatten()
            {
                let old = std::mem::replace(&mut self.index.get_mut(id).slots, slots);
                for (old, new) in old.iter().zip(&self.index.get(id).slots) {
                    copy(old, new);
                    self.allocator.free(old);
                }
                moved += namespace.block_footprint();
                self.index.release(id);
            } else if self.index.get(id).holds() == 1 {
                self.remove_held(id).parent.inspect(|&parent| self.index.release(parent));
                self.counters.evicted_blocks += 1;
            } else {
                self.index.release(id);
                pass.left += 1;
            }
        }
        pass.next < self.index.id_limit()
    }

    pub fn last_lease(&self) -> LeaseId {
        self.leases.last_id
    }

    /// Whether `lease`, or one given before it, has yet to end.
    pub fn has_lease_up_to(&self, lease: LeaseId) -> bool {
        self.leases.iter().any(|(_, id, _)| id <= lease)
    }
}
