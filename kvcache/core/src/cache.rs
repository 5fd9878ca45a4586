//! The cache's state machine.
//!
//! A shard of a block is empty, being written, or committed and immutable. It is committed only
//! after the same shard of its parent, so the blocks that are hits always form whole prefixes.

use std::time::Duration;

use smallvec::SmallVec;

use crate::allocator::{Slot, append_slot};
use crate::arenas::Arenas;
use crate::hbm::{GpuId, Hbm, HbmUsage, Use};
use crate::hints::Hints;
use crate::index::{Block, BlockId, Index};
use crate::lease::{Access, Lease, Leases};
use crate::namespace::{NamespaceId, Namespaces};
use crate::{ClientId, Error, Grant, Key, LeaseId, Namespace, NamespaceUsage};

/// Totals since the cache was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub lookups: u64,
    pub looked_up_blocks: u64,
    pub hit_blocks: u64,
    pub loaded_bytes: u64,
    pub stored_bytes: u64,
    pub evicted_blocks: u64,
}

#[derive(Clone, Debug)]
pub struct Usage {
    pub pool_bytes: u64,
    pub used_bytes: u64,
    pub blocks: u64,
    pub leases: u64,
    pub counters: Counters,
    pub namespaces: Vec<NamespaceUsage>,
    pub gpus: Vec<HbmUsage>,
}

/// Each `now` is the time since any fixed moment of the caller's choice.
#[derive(Debug, Default)]
pub struct Cache {
    index: Index,
    allocator: Arenas,
    gpus: Vec<Hbm>,
    namespaces: Namespaces,
    leases: Leases,
    hints: Hints,
    counters: Counters,
}

impl Cache {
    /// Grows the pool. Segments are numbered from zero in the order added.
    pub fn add_segment(&mut self, bytes: u32) {
        self.add_segment_on(bytes, None);
    }

    /// The same, for memory on a known NUMA node.
    pub fn add_segment_on(&mut self, bytes: u32, node: Option<u32>) {
        self.allocator.add_segment(bytes, node);
    }

    /// Adds one GPU's part of the HBM tier.
    pub fn add_gpu(&mut self, segment_bytes: &[u32]) -> GpuId {
        self.gpus.push(Hbm::new(segment_bytes));
        self.gpus.len() - 1
    }

    pub fn add_client(&mut self, client: ClientId) {
        self.leases.add_client(client);
    }

    /// Abandons the client's leases. Call this only when it can no longer be copying.
    pub fn remove_client(&mut self, client: ClientId) {
        for lease in self.leases.remove_client(client) {
            self.end_lease(&lease, false);
        }
    }

    /// How many leading `keys` can be loaded. Refreshes them, and keeps them for a moment.
    pub fn lookup(&mut self, keys: &[Key], now: Duration) -> usize {
        self.counters.lookups += 1;
        self.counters.looked_up_blocks += keys.len() as u64;
        let Some((hit, tip)) = self.index.longest_prefix(keys, Block::is_complete) else {
            return 0;
        };
        self.counters.hit_blocks += hit as u64;
        self.hints.add(&mut self.index, tip, now);
        self.index.touch(tip);
        hit
    }

    /// Leases one shard of as many leading `keys` as are hits, for reading.
    pub fn begin_load(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        self.begin_load_on(None, client, namespace, shard, keys)
    }

    /// The same, from the HBM tier of `gpu` where it has a block, and promoting the others.
    pub fn begin_load_on(
        &mut self,
        gpu: Option<GpuId>,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        let Some((blocks, tip)) = self.index.longest_prefix(keys, Block::is_complete) else {
            return Ok(Grant::default());
        };
        self.check_chain(known, tip, &keys[..blocks])?;
        self.index.hold(tip);
        self.index.touch(tip);
        self.hints.note_load(&mut self.index, tip, shard);
        Ok(self.grant(client, Lease { access: Access::Load, tip, blocks, shard, hbm: None }, gpu))
    }

    /// Leases one shard of the blocks that lack it, for writing. `parent` is the key before
    /// `keys`: the namespace digest at the start of a sequence.
    ///
    /// The grant stops short where nothing more can be evicted or another client is writing. It
    /// is empty if `parent` is gone, since a block without its prefix could never be hit.
    pub fn begin_store(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        parent: &Key,
        keys: &[Key],
        now: Duration,
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        if known.is_none() && self.namespaces.is_full() {
            return Err(Error::TooManyNamespaces);
        }
        let has_shard =
            |block: &Block| Some(block.namespace) == known && block.committed.contains(shard);
        let (skipped, base) = match self.index.longest_prefix(keys, has_shard) {
            Some((skipped, base)) => {
                self.check_chain(known, base, &keys[..skipped])?;
                (skipped, Some(base))
            }
            None if *parent == namespace.digest => (0, None),
            None => match self.index.longest_prefix(&[*parent], has_shard) {
                Some((_, base)) => (0, Some(base)),
                None => return Ok(Grant::default()),
            },
        };

        self.hints.expire(&mut self.index, now);
        let (tip, blocks) = self.claim_run(namespace, shard, base, &keys[skipped..]);
        let Some(tip) = tip else { return Ok(Grant::default()) };
        self.index.touch(tip);
        if blocks == 0 {
            self.index.release(tip);
            return Ok(Grant { skipped, ..Grant::default() });
        }
        let lease = Lease { access: Access::Store, tip, blocks, shard, hbm: None };
        Ok(Grant { skipped, ..self.grant(client, lease, None) })
    }

    /// Ends a lease. A store becomes visible if it was `copied` in full, and is dropped if not.
    pub fn finish(&mut self, client: ClientId, lease: LeaseId, copied: bool) -> Result<(), Error> {
        let lease = self.leases.remove(client, lease)?;
        self.end_lease(&lease, copied);
        Ok(())
    }

    pub fn usage(&self) -> Usage {
        Usage {
            pool_bytes: self.allocator.total_bytes(),
            used_bytes: self.allocator.total_bytes() - self.allocator.free_bytes(),
            blocks: self.index.len() as u64,
            leases: self.leases.len() as u64,
            counters: self.counters,
            namespaces: self.namespaces.usage(),
            gpus: self.gpus.iter().map(Hbm::usage).collect(),
        }
    }

    fn check_request(
        &self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
    ) -> Result<Option<NamespaceId>, Error> {
        self.leases.check_room(client)?;
        namespace.validate_shard(shard)?;
        self.namespaces.find(namespace)
    }

    /// A binary search takes the keys for a chain. No byte moves until that has been checked.
    fn check_chain(
        &self,
        namespace: Option<NamespaceId>,
        tip: BlockId,
        keys: &[Key],
    ) -> Result<(), Error> {
        let stored = self.index.lineage(tip).take(keys.len()).map(|block| &block.key);
        if Some(self.index.get(tip).namespace) == namespace && stored.eq(keys.iter().rev()) {
            Ok(())
        } else {
            Err(Error::BrokenChain)
        }
    }

    /// Marks the shard of a leading run of `keys` as being written. Returns the run's last block
    /// (or `base`, if it is empty) with a hold on it, and its length.
    fn claim_run(
        &mut self,
        namespace: &Namespace,
        shard: usize,
        base: Option<BlockId>,
        keys: &[Key],
    ) -> (Option<BlockId>, usize) {
        base.inspect(|&base| self.index.hold(base));
        let mut tip = base;
        let mut evicted = false;
        for (claimed, key) in keys.iter().enumerate() {
            let block = match self.index.find(key) {
                Some(existing) => self.join_block(existing, namespace, shard, tip),
                None => {
                    // Evicting for the whole run at once lets the freed slots merge.
                    if !std::mem::replace(&mut evicted, true) {
                        self.make_room(namespace, keys.len() - claimed);
                    }
                    self.create_block(*key, namespace, tip)
                }
            };
            let Some(block) = block else { return (tip, claimed) };
            self.index.get_mut(block).writing.insert(shard);
            tip = Some(block);
        }
        (tip, keys.len())
    }

    /// Moves the hold on `parent` to a block that another rank made, if its shard is empty.
    fn join_block(
        &mut self,
        id: BlockId,
        namespace: &Namespace,
        shard: usize,
        parent: Option<BlockId>,
    ) -> Option<BlockId> {
        let block = self.index.get(id);
        let same_place = block.parent == parent
            && self.namespaces.get(block.namespace).digest == namespace.digest;
        if !same_place || block.committed.contains(shard) || block.writing.contains(shard) {
            return None;
        }
        self.index.hold(id);
        parent.inspect(|&parent| self.index.release(parent));
        Some(id)
    }

    /// Takes the slots of all shards at once, so that every rank finds room or none does.
    fn create_block(
        &mut self,
        key: Key,
        namespace: &Namespace,
        parent: Option<BlockId>,
    ) -> Option<BlockId> {
        if !self.can_hold(namespace) || (self.index.is_full() && !self.evict_one()) {
            return None;
        }
        let mut slots = SmallVec::<[Slot; 1]>::with_capacity(namespace.shard_bytes.len());
        while let Some(&bytes) = namespace.shard_bytes.get(slots.len()) {
            let node = namespace.shard_nodes.get(slots.len()).copied().flatten();
            if let Some(slot) = self.allocator.allocate(bytes, node) {
                slots.push(slot);
            } else if !self.evict_one() {
                slots.iter().for_each(|slot| self.allocator.free(slot));
                return None;
            }
        }
        let namespace = self.namespaces.add_block(namespace);
        Some(self.index.insert_held(key, parent, namespace, slots))
    }

    /// A block larger than the pool must not empty the pool in vain.
    fn can_hold(&self, namespace: &Namespace) -> bool {
        namespace.block_footprint() <= self.allocator.total_bytes()
    }

    fn make_room(&mut self, namespace: &Namespace, blocks: usize) {
        if self.can_hold(namespace) {
            let wanted = namespace.block_footprint().saturating_mul(blocks as u64);
            while self.allocator.free_bytes() < wanted && self.evict_one() {}
        }
    }

    fn evict_one(&mut self) -> bool {
        let Some(victim) = self.index.next_victim() else { return false };
        self.remove_block(victim);
        self.counters.evicted_blocks += 1;
        true
    }

    fn remove_block(&mut self, id: BlockId) -> Option<BlockId> {
        let block = self.index.remove(id);
        block.slots.iter().for_each(|slot| self.allocator.free(slot));
        for hbm in &mut self.gpus {
            (0..block.slots.len()).for_each(|shard| hbm.forget(id, shard));
        }
        self.namespaces.remove_block(block.namespace);
        block.parent
    }

    fn shard_bytes(&self, lease: &Lease) -> u32 {
        self.namespaces.get(self.index.get(lease.tip).namespace).shard_bytes[lease.shard]
    }

    fn grant(&mut self, client: ClientId, mut lease: Lease, gpu: Option<GpuId>) -> Grant {
        let (shard, bytes) = (lease.shard, self.shard_bytes(&lease));
        let run = self.index.run(lease.tip, lease.blocks);
        lease.hbm =
            gpu.and_then(|gpu| Some((gpu, self.gpus.get_mut(gpu)?.claim(&run, shard, bytes))));
        let mut grant = Grant { blocks: lease.blocks, ..Grant::default() };
        for (place, &block) in run.iter().enumerate() {
            let mut source = &self.index.get(block).slots[shard][..];
            match lease.hbm.as_ref().map(|(gpu, claim)| (&self.gpus[*gpu], claim[place].1)) {
                Some((hbm, Use::Read)) => source = hbm.slot(block, shard),
                Some((hbm, Use::Promote)) => {
                    grant.promoted.push(place as u32);
                    append_slot(&mut grant.promoted_extents, hbm.slot(block, shard), bytes);
                }
                _ => {}
            }
            append_slot(&mut grant.extents, source, bytes);
        }
        Grant { lease: Some(self.leases.insert(client, lease)), ..grant }
    }

    fn end_lease(&mut self, lease: &Lease, copied: bool) {
        let blocks_moved = if copied { lease.blocks as u64 } else { 0 };
        let shard_bytes = self.shard_bytes(lease);
        let bytes_moved = blocks_moved * u64::from(shard_bytes);
        if let Some((gpu, claim)) = &lease.hbm {
            self.gpus[*gpu].release(claim, lease.shard, shard_bytes, copied);
        }
        self.index.release(lease.tip);
        if lease.access == Access::Load {
            self.counters.loaded_bytes += bytes_moved;
            return;
        }
        self.counters.stored_bytes += bytes_moved;
        let mut next = Some(lease.tip);
        for _ in 0..lease.blocks {
            let Some(id) = next else { break };
            let block = self.index.get_mut(id);
            block.writing.remove(lease.shard);
            if copied {
                block.committed.insert(lease.shard);
            }
            next = if block.is_unused() { self.remove_block(id) } else { block.parent };
        }
    }
}
