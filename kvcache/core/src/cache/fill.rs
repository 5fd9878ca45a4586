//! A fill is the read of one block, with all its shards, from a lower tier into slots of the pool.
//! This module reserves the slots and commits the block. The daemon does the I/O in between.

use std::time::Duration;

use super::Cache;
use crate::eviction::{NodeId, Score};
use crate::ids::BlockId;
use crate::index::{Block, Shards};
use crate::listing::TierSet;
use crate::staging::Direction;
use crate::{Extent, Key, Namespace};

/// A block that is being read. Give each back to [`Cache::end_fill`], in order.
#[derive(Debug)]
#[must_use]
pub struct Fill {
    id: BlockId,
    pub key: Key,
    /// The lower tiers whose listings have the block.
    pub tiers: TierSet,
    /// Joined in order, these are where its shards go.
    pub extents: Vec<Extent>,
}

/// Names a fill until it is ended.
#[derive(Clone, Copy, Debug)]
pub struct FillId(BlockId);

impl Fill {
    pub fn id(&self) -> FillId {
        FillId(self.id)
    }
}

impl Cache {
    /// Takes pool slots for the blocks of a prompt that follow its leading hits. It goes as far as
    /// eviction would admit a store of them, or ignores their scores if `force` is set. Fills never
    /// take more than half of the pool.
    pub fn begin_chain_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        force: bool,
        now: Duration,
    ) -> Vec<Fill> {
        let (hits, base) = self.index.longest_prefix(keys, Block::is_complete).unzip();
        let keys = &keys[hits.unwrap_or(0)..];
        if keys.is_empty() {
            return Vec::new();
        }
        let keys = &keys[..keys.len().min(self.fill_room(namespace, now))];
        let is_own =
            |id| self.namespaces.get(self.index.get(id).namespace).digest == namespace.digest;
        if keys.first().is_none_or(|key| self.index.find(key).is_some()) || !base.is_none_or(is_own)
        {
            return Vec::new();
        }
        let nodes = self.prepare_run(namespace, base, keys);
        let score_of = |cache: &Self, node| {
            if force { Score::MAX } else { cache.scorer.admission_score(node) }
        };
        self.make_room(namespace, keys.len(), score_of(self, nodes[0]));

        let (mut tip, mut fills) = (base, Vec::new());
        for (key, node) in keys.iter().zip(nodes) {
            let (is_new, score) = (self.index.find(key).is_none(), score_of(self, node));
            let created = is_new.then(|| self.create_block(*key, namespace, tip, node, score));
            let Some(id) = created.flatten() else { break };
            // The fill needs a reference of its own, since the one from `create_block` passes to
            // the block's child.
            self.index.add_ref(id);
            fills.push(self.start_filling(id, key));
            tip = Some(id);
        }
        if let Some(tip) = tip {
            self.index.touch(tip);
            self.index.release(tip);
        }
        fills
    }

    /// Takes pool slots for those of some sparse blocks that the pool lacks.
    pub fn begin_sparse_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        now: Duration,
    ) -> Vec<Fill> {
        let (room, mut fills) = (self.fill_room(namespace, now), Vec::new());
        for key in keys {
            if fills.len() < room && self.index.find(key).is_none() && !self.is_in_memory(key) {
                let Some(id) =
                    self.create_block(*key, namespace, None, NodeId::default(), Score::MAX)
                else {
                    break;
                };
                self.index.mark_sparse(id);
                self.index.touch(id);
                fills.push(self.start_filling(id, key));
            }
        }
        fills
    }

    /// Takes staging slots for the leading ones of `keys` that are not in memory yet.
    pub fn begin_staged_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        now: Duration,
    ) -> Vec<Fill> {
        // Blocks that were read ahead must outlast a slow read before them, or they are read twice.
        for key in keys {
            self.find_staged(key).inspect(|&id| self.staging.renew(id, now));
        }
        let missing: Vec<_> = keys.iter().filter(|key| !self.is_in_memory(key)).collect();
        if missing.is_empty() || !self.admits(namespace) {
            return Vec::new();
        }
        self.make_staging_room(Direction::FromTier, namespace, missing.len(), now);
        let fill = |key: &Key| {
            let is_new = self.find_staged(key).is_none();
            let id = is_new
                .then(|| self.create_staged(Direction::FromTier, key, None, namespace, now))??;
            Some(self.start_filling(id, key))
        };
        missing.into_iter().map_while(fill).collect()
    }

    /// Returns whether the block is now a hit: it must have been `read`, and its parent complete.
    pub fn end_fill(&mut self, Fill { id, .. }: Fill, read: bool, now: Duration) -> bool {
        let parent = self.index.get(id).parent.map(|parent| self.index.get(parent));
        let is_hit = read && parent.is_none_or(Block::is_complete);
        if !self.index.get(id).is_staged {
            self.filling_bytes -= self.footprint_of(&[id]);
        }
        self.staging.renew(id, now);
        let block = self.index.get_mut(id);
        (block.is_filling, block.writing) = (false, Shards::default());
        if is_hit {
            block.committed = Shards::all(block.slots.len());
            self.note_change(id, true);
        }
        self.index.release(id);
        self.remove_while(id, Block::is_unused);
        is_hit
    }

    /// Stops waiting for a read that may never end, so that the block can be read from another tier
    /// or stored again. Its slots stay taken until [`Self::end_fill`].
    pub fn abandon_fill(&mut self, FillId(id): FillId) {
        self.hide(id);
    }

    fn start_filling(&mut self, id: BlockId, key: &Key) -> Fill {
        let block = self.index.get_mut(id);
        (block.is_filling, block.writing) = (true, Shards::all(block.slots.len()));
        if !self.index.get(id).is_staged {
            self.filling_bytes += self.footprint_of(&[id]);
        }
        let namespace = self.namespaces.get(self.index.get(id).namespace);
        let tiers = self.tiers_with(namespace, key, TierSet::ALL);
        Fill { id, key: *key, tiers, extents: self.extents_of(id) }
    }

    /// How many more blocks may be filled into the pool.
    fn fill_room(&mut self, namespace: &Namespace, now: Duration) -> usize {
        self.hints.expire(&mut self.index, now);
        let bytes = (self.pool_bytes() / 2).saturating_sub(self.filling_bytes);
        if self.admits(namespace) { (bytes / namespace.block_footprint()) as usize } else { 0 }
    }

    /// Whether blocks of this namespace could enter the pool.
    pub fn admits(&self, namespace: &Namespace) -> bool {
        let known = namespace.validate().and_then(|()| self.namespaces.find(namespace));
        known.is_ok_and(|known| known.is_some() || !self.namespaces.is_full())
            && self.fits_in_pool(namespace)
    }
}
