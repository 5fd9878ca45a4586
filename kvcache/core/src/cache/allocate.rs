//! Finds room for the blocks of a store, by evicting those with a lower score.

use smallvec::SmallVec;

use super::{Cache, STEP_BLOCKS};
use crate::allocator::Slot;
use crate::arenas::Preference;
use crate::eviction::{NodeId, Score};
use crate::ids::BlockId;
use crate::index::Block;
use crate::{Key, Namespace};

/// A block's score changes with its age, so each store recomputes this many scores.
const RANKS_REFRESHED: usize = 32;

impl Cache {
    /// Runs a store or a fill of this many `blocks`, which may evict only a few more than that.
    /// Returns its result, and whether it reached the limit. A large block can displace very many
    /// small ones. The limit ends with a store's first block, so one that reaches it has got
    /// nothing, and can simply be repeated.
    pub fn with_eviction_limit<T>(
        &mut self,
        blocks: usize,
        work: impl FnOnce(&mut Self) -> T,
    ) -> (T, bool) {
        self.evictions_left = blocks + 4 * STEP_BLOCKS;
        let result = work(self);
        (result, std::mem::replace(&mut self.evictions_left, usize::MAX) == 0)
    }

    /// Gets ready to add `keys` after `base`, to which the caller gets a reference. Returns each
    /// key's node in eviction's history.
    pub(super) fn prepare_run(
        &mut self,
        namespace: &Namespace,
        base: Option<BlockId>,
        keys: &[Key],
    ) -> Vec<NodeId> {
        base.inspect(|&base| self.index.add_ref(base));
        self.scorer.set_pool_blocks(self.pool_blocks(namespace));
        let parent =
            base.map(|base| self.index.get(base)).map(|block| (block.history_node, &block.key));
        let nodes = self.scorer.record_store(parent, keys);
        // The first rank of an engine has done this for the others.
        if keys.first().is_some_and(|key| self.index.find(key).is_none()) {
            self.index.rank(&self.scorer, RANKS_REFRESHED);
        }
        nodes
    }

    /// Marks the shard of a leading run of `keys` as being written. Returns the run's last block
    /// (or `base`, if it is empty) with a reference for the caller, and the run's length.
    pub(super) fn claim_run(
        &mut self,
        namespace: &Namespace,
        shard: usize,
        base: Option<BlockId>,
        keys: &[Key],
    ) -> (Option<BlockId>, usize) {
        let nodes = self.prepare_run(namespace, base, keys);
        let engine = self.engine_of_branch(base, keys.len());

        let mut tip = base;
        let (mut room_for, mut score) = (None, Score::MAX);
        for (claimed, (key, &node)) in keys.iter().zip(&nodes).enumerate() {
            let block = match self.index.find(key) {
                Some(existing) => self.join_block(existing, namespace, shard, tip),
                None if self.is_partly_staged(key) => None,
                None => {
                    // Evicting for a whole history node at once lets the freed slots merge.
                    if room_for.replace(node) != Some(node) {
                        let alike = nodes[claimed..].iter().take_while(|&&other| other == node);
                        score = self.scorer.admission_score(node);
                        self.make_room(namespace, alike.count(), score);
                    }
                    if self.evictions_left == 0 {
                        return (tip, claimed);
                    }
                    let block = self.create_block(*key, namespace, tip, node, score);
                    match block {
                        Some(id) => self.index.set_engine(id, engine),
                        None => self.count_declined(keys.len() - claimed, shard, score),
                    }
                    block
                }
            };
            let Some(block) = block else { return (tip, claimed) };
            self.evictions_left = usize::MAX;
            self.index.get_mut(block).writing.insert(shard);
            tip = Some(block);
        }
        (tip, keys.len())
    }

    /// Marks the shard as being written in those of `keys` that lack it, and references each.
    /// Returns them with their positions in `keys`, and how many keys were handled before room ran
    /// out.
    pub(super) fn claim_sparse(
        &mut self,
        namespace: &Namespace,
        shard: usize,
        anchor: Option<BlockId>,
        keys: &[Key],
    ) -> (Vec<(u32, BlockId)>, usize) {
        let node = anchor.map(|anchor| self.index.get(anchor).history_node);
        let found = keys.iter().filter_map(|key| self.index.find(key));
        let present: Vec<_> = anchor.into_iter().chain(found).collect();
        // Making room must evict neither the anchor nor blocks of this store.
        present.iter().for_each(|&id| self.index.add_ref(id));
        // Each sparse block is a candidate of its own, so more keys need more scores refreshed.
        self.index.rank(&self.scorer, RANKS_REFRESHED + 2 * keys.len());
        let score = self.scorer.admission_score(node.unwrap_or_default());
        let absent = keys.len() + usize::from(anchor.is_some()) - present.len();
        self.make_room(namespace, absent, score);

        let (mut claimed, mut reached) = (Vec::new(), 0);
        let has_room = self.evictions_left > 0;
        for key in keys.iter().take_while(|_| has_room) {
            let block = match self.index.find(key) {
                Some(existing) => self.join_block(existing, namespace, shard, None),
                None if self.is_partly_staged(key) => break,
                None => {
                    let node = node.unwrap_or_default();
                    let Some(new) = self.create_block(*key, namespace, None, node, score) else {
                        break;
                    };
                    Some(new)
                }
            };
            if let Some(id) = block {
                self.evictions_left = usize::MAX;
                let block = self.index.get_mut(id);
                block.writing.insert(shard);
                block.history_node = node.unwrap_or(block.history_node);
                self.index.mark_sparse(id);
                self.index.touch(id);
                claimed.push((reached as u32, id));
            }
            reached += 1;
        }
        if reached < keys.len() {
            self.count_declined(keys.len() - reached, shard, score);
        }
        for id in present {
            self.index.touch(id);
            self.index.release(id);
        }
        (claimed, reached)
    }

    /// Removes a block that only the caller references. The caller then references its parent.
    pub(super) fn remove_block(&mut self, id: BlockId) -> Block {
        debug_assert!(!self.is_frozen);
        self.note_change(id, false);
        let block = self.index.remove(id, &self.scorer);
        block.slots.iter().for_each(|slot| self.allocator.free(slot));
        for hbm in &mut self.gpus {
            (0..block.slots.len()).for_each(|shard| hbm.forget(id, shard));
        }
        if self.namespaces.remove_block(block.namespace) {
            self.index.forget_namespace(block.namespace);
        }
        block
    }

    /// Removes a block without references, and then those ancestors that nothing else references
    /// and whose last use passes `test`. Returns how many it removed, which is at most `limit`.
    pub(super) fn remove_with_prefix(
        &mut self,
        mut id: BlockId,
        limit: usize,
        test: impl Fn(u64) -> bool,
    ) -> usize {
        self.index.add_ref(id);
        let mut removed = 1;
        while let Some(parent) = self.remove_block(id).parent {
            let block = self.index.get(parent);
            if removed == limit || block.ref_count() > 1 || !test(block.last_used) {
                self.index.release(parent);
                break;
            }
            (id, removed) = (parent, removed + 1);
        }
        removed
    }

    /// Removes the block and then its ancestors, for as long as they pass `test`, which must fail
    /// for any block that has a reference.
    pub(super) fn remove_while(&mut self, id: BlockId, test: impl Fn(&Block) -> bool) {
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| test(self.index.get(id))) {
            self.index.add_ref(id);
            next = self.remove_block(id).parent;
            next.inspect(|&parent| self.index.release(parent));
        }
    }

    /// How many full-attention blocks the pool would hold, if each came with as many sparse blocks
    /// as it does now.
    pub(super) fn pool_blocks(&self, namespace: &Namespace) -> usize {
        let total = self.allocator.total_bytes();
        let used = total - self.allocator.free_bytes() + namespace.block_footprint();
        (total / (used / (self.index.chained_blocks() as u64 + 1)).max(1)) as usize
    }

    /// Moves the caller's reference from `parent` to a block that another rank has created, if this
    /// rank's shard of it is still empty.
    pub(super) fn join_block(
        &mut self,
        id: BlockId,
        namespace: &Namespace,
        shard: usize,
        parent: Option<BlockId>,
    ) -> Option<BlockId> {
        let block = self.index.get(id);
        let is_same_block = block.parent == parent
            && self.namespaces.get(block.namespace).digest == namespace.digest;
        if !is_same_block || block.committed.contains(shard) || block.writing.contains(shard) {
            return None;
        }
        self.index.add_ref(id);
        parent.inspect(|&parent| self.index.release(parent));
        Some(id)
    }

    pub(super) fn create_block(
        &mut self,
        key: Key,
        namespace: &Namespace,
        parent: Option<BlockId>,
        node: NodeId,
        score: Score,
    ) -> Option<BlockId> {
        if self.fit_quota(namespace, 1) == 0 {
            return None;
        }
        let mut block = self.allocate_block(key, namespace, score)?;
        (block.parent, block.history_node) = (parent, node);
        Some(self.index.insert(block))
    }

    /// Makes room by evicting blocks that score up to `score`. The caller adds the block to the
    /// index.
    pub(super) fn allocate_block(
        &mut self,
        key: Key,
        namespace: &Namespace,
        score: Score,
    ) -> Option<Block> {
        if !self.fits_in_pool(namespace) || (self.index.is_full() && !self.evict(0, score)) {
            return None;
        }
        let slots = self.allocate_slots(namespace, score)?;
        let mut block = Block::new(key, None, self.namespaces.add_block(namespace));
        block.slots = slots;
        Some(block)
    }

    /// Takes the slots of all shards at once, so that every rank finds room or none does.
    pub(super) fn allocate_slots(
        &mut self,
        namespace: &Namespace,
        score: Score,
    ) -> Option<SmallVec<[Slot; 1]>> {
        let mut slots = SmallVec::<[Slot; 1]>::with_capacity(namespace.shard_bytes.len());
        while let Some(&bytes) = namespace.shard_bytes.get(slots.len()) {
            if let Some(slot) =
                self.allocator.allocate(bytes, Preference::of(namespace, slots.len()))
            {
                slots.push(slot);
            } else if !self.evict(0, score) {
                slots.iter().for_each(|slot| self.allocator.free(slot));
                return None;
            }
        }
        Some(slots)
    }

    /// A block larger than the pool must not empty the pool in vain.
    pub(super) fn fits_in_pool(&self, namespace: &Namespace) -> bool {
        namespace.block_footprint() <= self.allocator.total_bytes()
    }

    pub(super) fn make_room(&mut self, namespace: &Namespace, blocks: usize, score: Score) {
        if self.fits_in_pool(namespace) {
            let blocks = self.fit_quota(namespace, blocks);
            let wanted = namespace.block_footprint().saturating_mul(blocks as u64);
            while self.allocator.free_bytes() < wanted && self.evict(wanted, score) {}
        }
    }

    /// Counts blocks that found no room, if the reason was their low score.
    fn count_declined(&mut self, blocks: usize, shard: usize, score: Score) {
        if shard == 0
            && self.evictions_left > 0
            && self.index.next_victim(&self.scorer).is_some_and(|(own, _)| own > score)
        {
            self.counters.declined_blocks += blocks as u64;
        }
    }

    /// Evicts a block, if one scores no more than `score`, and then its ancestors of the same rank,
    /// until `wanted` bytes are free. Returns whether it evicted any.
    fn evict(&mut self, wanted: u64, score: Score) -> bool {
        let victim = self.index.next_victim(&self.scorer).filter(|&(own, _)| own <= score);
        let Some((_, mut victim)) = victim.filter(|_| self.evictions_left > 0) else {
            return false;
        };
        let is_counted = !self.index.is_hidden(victim);
        self.index.add_ref(victim);
        loop {
            let block = self.remove_block(victim);
            self.counters.evicted_blocks += u64::from(is_counted);
            self.evictions_left -= 1;
            let Some(parent) = block.parent else { return true };
            let is_done = self.allocator.free_bytes() >= wanted || self.evictions_left == 0;
            if is_done || !self.index.is_evicted_with(parent, &block) {
                self.index.release(parent);
                return true;
            }
            victim = parent;
        }
    }
}
