//! One GPU's part of the HBM tier: copies of the shards that were last loaded there.
//!
//! DRAM keeps every block, so demoting one moves no byte. A shard is promoted by the client that
//! has just loaded it, from its own pages, so that takes no second trip over the link.

use std::collections::BTreeSet;

use hashbrown::HashMap;

use crate::Extent;
use crate::allocator::{Allocator, Slot, slot_bytes};
use crate::ids::BlockId;

/// A GPU's segments are numbered from here, and DRAM's from zero.
pub const FIRST_HBM_SEGMENT: u32 = 1 << 31;

pub(crate) type Shard = (BlockId, usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HbmUsage {
    pub pool_bytes: u64,
    pub used_bytes: u64,
    pub shards: u64,
    pub loaded_bytes: u64,
    pub promoted_bytes: u64,
    pub demoted_shards: u64,
}

#[derive(Debug)]
pub(crate) struct Replica {
    pub slot: Slot,
    /// Until the replica is ready, the load that promotes it is still writing it.
    pub ready: bool,
    pub ref_count: u32,
    pub last_used: u64,
}

/// What one load does with each of its blocks in the HBM tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Promote,
    /// The block is read from DRAM: HBM has no room for it, or another load is promoting it.
    Bypass,
}

#[derive(Debug, Default)]
pub(crate) struct Hbm {
    allocator: Allocator,
    replicas: HashMap<Shard, Replica>,
    /// The replicas that no lease references, least recently used first.
    idle: BTreeSet<(u64, Shard)>,
    uses: u64,
    pub totals: HbmUsage,
}

impl Hbm {
    pub fn new(segment_bytes: &[u32]) -> Self {
        let mut hbm = Self::default();
        for (segment, &bytes) in (FIRST_HBM_SEGMENT..).zip(segment_bytes) {
            hbm.allocator.add_segment(segment, bytes);
        }
        hbm
    }

    pub fn replicas(&self) -> impl Iterator<Item = (&Shard, &Replica)> {
        self.replicas.iter()
    }

    /// Fills an empty tier with the replicas from a takeover. Returns `None` if they do not fit.
    pub fn restore(&mut self, replicas: HashMap<Shard, Replica>) -> Option<()> {
        let mut used: Vec<_> = replicas.values().flat_map(|r| r.slot.iter().copied()).collect();
        used.sort_unstable_by_key(|extent| extent.address());
        let idle = replicas.iter().filter(|(_, replica)| replica.ref_count == 0);
        self.idle = idle.map(|(&shard, replica)| (replica.last_used, shard)).collect();
        self.uses = replicas.values().map(|replica| replica.last_used).max().unwrap_or(0);
        self.replicas = replicas;
        self.allocator.occupy(&used)
    }

    /// References the run's existing replicas, and makes room to promote its first missing ones.
    pub fn claim(&mut self, run: &[BlockId], shard: usize, bytes: u32) -> Vec<(BlockId, Use)> {
        let mut claim: Vec<_> = run.iter().map(|&block| (block, Use::Bypass)).collect();
        for (block, usage) in &mut claim {
            if let Some(replica) = self.replicas.get_mut(&(*block, shard)).filter(|r| r.ready) {
                self.idle.remove(&(replica.last_used, (*block, shard)));
                replica.ref_count += 1;
                *usage = Use::Read;
            }
        }
        for (block, usage) in &mut claim {
            if !self.replicas.contains_key(&(*block, shard)) {
                let Some(slot) = self.allocate(bytes) else { break };
                let replica = Replica { slot, ready: false, ref_count: 1, last_used: 0 };
                self.replicas.insert((*block, shard), replica);
                *usage = Use::Promote;
            }
        }
        claim
    }

    pub fn slot(&self, block: BlockId, shard: usize) -> &[Extent] {
        &self.replicas[&(block, shard)].slot
    }

    pub fn release(&mut self, claim: &[(BlockId, Use)], shard: usize, bytes: u32, copied: bool) {
        // Going backwards makes the end of a prompt be demoted before its start.
        for &(block, usage) in claim.iter().rev() {
            let total = match usage {
                Use::Read => &mut self.totals.loaded_bytes,
                Use::Promote => &mut self.totals.promoted_bytes,
                Use::Bypass => continue,
            };
            *total += if copied { u64::from(bytes) } else { 0 };
            let Some(replica) = self.replicas.get_mut(&(block, shard)) else { continue };
            self.uses += 1;
            (replica.ref_count, replica.last_used) = (replica.ref_count - 1, self.uses);
            replica.ready |= copied;
            if !replica.ready {
                self.forget(block, shard);
            } else if replica.ref_count == 0 {
                self.idle.insert((replica.last_used, (block, shard)));
            }
        }
    }

    /// Drops a replica, which no lease may reference.
    pub fn forget(&mut self, block: BlockId, shard: usize) {
        if let Some(replica) = self.replicas.remove(&(block, shard)) {
            debug_assert_eq!(replica.ref_count, 0);
            self.idle.remove(&(replica.last_used, (block, shard)));
            self.allocator.free(&replica.slot);
        }
    }

    pub fn usage(&self) -> HbmUsage {
        let pool_bytes = self.allocator.total_bytes();
        let used_bytes = pool_bytes - self.allocator.free_bytes();
        HbmUsage { pool_bytes, used_bytes, shards: self.replicas.len() as u64, ..self.totals }
    }

    fn allocate(&mut self, bytes: u32) -> Option<Slot> {
        // A shard larger than the pool must not empty the pool in vain.
        while u64::from(slot_bytes(bytes)) <= self.allocator.total_bytes() {
            if let Some(slot) = self.allocator.allocate(bytes) {
                return Some(slot);
            }
            let &(_, (block, shard)) = self.idle.first()?;
            self.forget(block, shard);
            self.totals.demoted_shards += 1;
        }
        None
    }
}
