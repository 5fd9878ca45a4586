//! Room for blocks that the daemon reads from a lower tier. It writes all shards at once.

use std::time::Duration;

use super::Cache;
use super::room::RANKS_REFRESHED;
use super::transit::{Way, transit_key};
use crate::eviction::{NodeId, Score};
use crate::index::{Block, BlockId, Shards};
use crate::{Extent, Key, Namespace};

/// A block that is being read. Give each back to [`Cache::end_fill`], in order.
#[derive(Debug)]
#[must_use]
pub struct Fill {
    id: BlockId,
    pub key: Key,
    /// Joined in order, these take its shards.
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
    /// Whether a load of this block needs no further read.
    pub fn is_at_hand(&self, key: &Key) -> bool {
        let is_ready = |key: &Key| {
            let block = self.index.find(key).map(|id| self.index.get(id));
            block.is_some_and(|block| block.is_complete() || block.is_filling)
        };
        is_ready(key) || is_ready(&transit_key(key))
    }

    /// Whether it is being read into room that the pool will keep.
    pub fn is_filling(&self, key: &Key) -> bool {
        self.index.find(key).is_some_and(|id| self.index.get(id).is_filling)
    }

    /// Room to keep the blocks of a prompt that follow its leading hits, as far as the policy
    /// would take a store of them, or regardless if the caller `insists`. Reads for this never take
    /// more than half of the pool.
    pub fn begin_chain_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        insists: bool,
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
        base.inspect(|&base| self.index.hold(base));
        self.scorer.set_pool_blocks(self.pool_blocks(namespace));
        let parent =
            base.map(|base| self.index.get(base)).map(|block| (block.history_node, &block.key));
        let nodes = self.scorer.record_store(parent, keys);
        self.index.rank(&self.scorer, RANKS_REFRESHED);
        let score_of = |cache: &Self, node| {
            if insists { Score::MAX } else { cache.scorer.admission_score(node) }
        };
        self.make_room(namespace, keys.len(), score_of(self, nodes[0]));

        let (mut tip, mut fills) = (base, Vec::new());
        for (key, node) in keys.iter().zip(nodes) {
            let (is_new, score) = (self.index.find(key).is_none(), score_of(self, node));
            let created = is_new.then(|| self.create_block(*key, namespace, tip, node, score));
            let Some(id) = created.flatten() else { break };
            // The fill's own hold. The first becomes the next block's.
            self.index.hold(id);
            fills.push(self.start_filling(id, key));
            tip = Some(id);
        }
        if let Some(tip) = tip {
            self.index.touch(tip);
            self.index.release(tip);
        }
        fills
    }

    /// Room to keep those of some sparse blocks that the pool lacks.
    pub fn begin_sparse_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        now: Duration,
    ) -> Vec<Fill> {
        let (room, mut fills) = (self.fill_room(namespace, now), Vec::new());
        for key in keys {
            if fills.len() < room && self.index.find(key).is_none() && !self.is_at_hand(key) {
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

    /// Room in transit for the leading ones of `keys` that are not at hand.
    pub fn begin_transit_fill(
        &mut self,
        namespace: &Namespace,
        keys: &[Key],
        now: Duration,
    ) -> Vec<Fill> {
        // Those that were read ahead must outlast a slow block before them, or be read again.
        if !self.transit.is_empty() {
            for id in keys.iter().filter_map(|key| self.index.find(&transit_key(key))) {
                self.transit.renew(id, now);
            }
        }
        let wanted: Vec<_> = keys.iter().filter(|key| !self.is_at_hand(key)).collect();
        if wanted.is_empty() || !self.admits(namespace) {
            return Vec::new();
        }
        self.make_way(Way::Up, namespace, wanted.len(), now);
        let fill = |key: &Key| {
            let is_new = self.index.find(&transit_key(key)).is_none();
            let id =
                is_new.then(|| self.create_in_transit(Way::Up, key, None, namespace, now))??;
            Some(self.start_filling(id, key))
        };
        wanted.into_iter().map_while(fill).collect()
    }

    /// The block becomes a hit if it was `read` in full, and so was its parent. Returns whether.
    pub fn end_fill(&mut self, Fill { id, .. }: Fill, read: bool, now: Duration) -> bool {
        let parent = self.index.get(id).parent.map(|parent| self.index.get(parent));
        let is_hit = read && parent.is_none_or(Block::is_complete);
        if !self.transit.has(id) {
            self.filling_bytes -= self.footprint_of(&[id]);
        }
        self.transit.renew(id, now);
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

    /// For a read that may never end. Nothing waits for it any more, so the block can be read from
    /// elsewhere or stored. Its room stays taken until [`Self::end_fill`].
    pub fn abandon_fill(&mut self, FillId(id): FillId) {
        if !self.index.get(id).is_hidden {
            self.index.hide(id);
            self.hidden.push(id);
        }
    }

    fn start_filling(&mut self, id: BlockId, key: &Key) -> Fill {
        let block = self.index.get_mut(id);
        (block.is_filling, block.writing) = (true, Shards::all(block.slots.len()));
        if !self.transit.has(id) {
            self.filling_bytes += self.footprint_of(&[id]);
        }
        Fill { id, key: *key, extents: self.extents_of(id) }
    }

    /// In blocks.
    fn fill_room(&mut self, namespace: &Namespace, now: Duration) -> usize {
        self.hints.expire(&mut self.index, now);
        let bytes = (self.pool_bytes() / 2).saturating_sub(self.filling_bytes);
        if self.admits(namespace) { (bytes / namespace.block_footprint()) as usize } else { 0 }
    }

    /// Whether blocks of this namespace could enter the pool.
    pub fn admits(&self, namespace: &Namespace) -> bool {
        let known = namespace.validate().and_then(|()| self.namespaces.find(namespace));
        known.is_ok_and(|known| known.is_some() || !self.namespaces.is_full())
            && self.can_hold(namespace)
    }
}
