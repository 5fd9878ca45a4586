//! Shrinking the pool: segments are closed, and their blocks move into the others.

use super::{Cache, STEP_BLOCKS};
use crate::eviction::Score;
use crate::ids::BlockId;
use crate::{Extent, LeaseId, Namespace};

const STEP_BYTES: u64 = 1 << 20;

/// One pass over the pool.
#[derive(Debug, Default)]
pub struct Relocation {
    next: usize,
    /// Blocks that could not move yet, for which another pass is needed.
    pub left: usize,
    /// Vacated extents in open segments, which may still be read. See [`Cache::free_vacated`].
    pub vacated: Vec<Extent>,
}

impl Cache {
    /// Stops allocating in a segment, whose size is `bytes`.
    pub fn close_segment(&mut self, segment: u32, bytes: u32) {
        self.allocator.close_segment(segment, bytes);
    }

    /// Moves a few blocks out of closed segments with `copy`, evicting by the policy to make room.
    /// Returns whether the pass has more steps. Leases given so far may still read the old slots.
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
            let is_leaving =
                |&shard: &usize| self.allocator.is_in_closed_segment(&block.slots[shard]);
            let shards: Vec<_> = (0..block.slots.len()).filter(is_leaving).collect();
            if shards.is_empty() {
                continue;
            }
            if block.writing.len() > 0 {
                pass.left += 1;
                continue;
            }
            let whole = self.namespaces.get(block.namespace);
            let node = |&shard: &usize| whole.shard_nodes.get(shard).copied().flatten();
            let leaving = Namespace {
                shard_bytes: shards.iter().map(|&shard| whole.shard_bytes[shard]).collect(),
                shard_nodes: shards.iter().map(node).collect(),
                ..whole.clone()
            };
            let fits = self.fits_in_pool(whole);
            self.index.add_ref(id);
            if let Some(slots) = fits.then(|| self.allocate_slots(&leaving, Score::MAX)).flatten() {
                for (shard, new) in shards.into_iter().zip(slots) {
                    copy(&self.index.get(id).slots[shard], &new);
                    let old = std::mem::replace(&mut self.index.get_mut(id).slots[shard], new);
                    let is_open =
                        |extent: &Extent| !self.allocator.is_in_closed_segment(&[*extent]);
                    pass.vacated.extend(old.into_iter().filter(is_open));
                }
                moved += leaving.block_footprint();
                self.index.release(id);
            } else if self.index.get(id).ref_count() == 1 {
                self.remove_block(id).parent.inspect(|&parent| self.index.release(parent));
                self.counters.evicted_blocks += 1;
            } else {
                self.index.release(id);
                pass.left += 1;
            }
        }
        pass.next < self.index.id_limit()
    }

    /// Call this once every lease and write that could read the vacated extents has ended.
    pub fn free_vacated(&mut self, vacated: &[Extent]) {
        vacated.iter().for_each(|&extent| self.allocator.free(&[extent]));
    }

    pub fn last_lease(&self) -> LeaseId {
        self.leases.last_id
    }

    /// Whether `lease`, or one given before it, has yet to end.
    pub fn has_lease_up_to(&self, lease: LeaseId) -> bool {
        self.leases.iter().any(|(_, id, _)| id <= lease)
    }
}
