//! What the daemon needs in order to copy blocks down to lower tiers, and to tell routers.

use super::Cache;
use super::transit::transit_key;
use crate::allocator::append_slot;
use crate::index::BlockId;
use crate::{Extent, Key, Namespace};

/// Keeps a block in the pool until it is given back.
#[derive(Debug)]
#[must_use]
pub struct Hold(BlockId);

#[derive(Debug)]
pub struct Held<'a> {
    pub namespace: &'a Namespace,
    /// The block before it in a chain.
    pub parent: Option<Key>,
    /// Joined in order, these are its shards.
    pub extents: Vec<Extent>,
}

impl Cache {
    /// The blocks that clients have completed since the last call, parents first. The first call
    /// starts the record.
    pub fn take_completed(&mut self) -> Vec<Key> {
        self.completed.replace(Vec::new()).unwrap_or_default()
    }

    /// Likewise, each block that became a hit or stopped being one.
    pub fn take_changes(&mut self) -> Vec<(Key, bool)> {
        self.changes.replace(Vec::new()).unwrap_or_default()
    }

    /// Whether the pool keeps this block. One in transit does not count.
    pub fn has(&self, key: &Key) -> bool {
        self.hit(key).is_some()
    }

    /// Whether a block that the pool will keep has a shard that is not yet committed.
    pub fn is_unfinished(&self, key: &Key) -> bool {
        self.index.find(key).is_some_and(|id| !self.index.get(id).is_complete())
    }

    /// Whether it is in the pool in any state, if only in transit.
    pub fn knows(&self, key: &Key) -> bool {
        self.index.find(key).or_else(|| self.index.find(&transit_key(key))).is_some()
    }

    /// The digest of a hit's namespace, and its prefix in order, up to and with the hit itself. The
    /// prefix starts after the nearest block for which `stops` holds.
    pub fn prefix_back_to(
        &self,
        key: &Key,
        mut stops: impl FnMut(&Key) -> bool,
    ) -> Option<(Key, Vec<Key>)> {
        let id = self.hit(key)?;
        let lineage = self.index.lineage(id).map(|block| block.key);
        let mut keys: Vec<_> = lineage.take_while(|key| !stops(key)).collect();
        keys.reverse();
        Some((self.namespaces.get(self.index.get(id).namespace).digest, keys))
    }

    pub fn footprint(&self, hold: &Hold) -> u64 {
        self.footprint_of(&[hold.0])
    }

    pub fn hold(&mut self, key: &Key) -> Option<Hold> {
        let id = self.hit(key).or_else(|| self.hit(&transit_key(key)))?;
        self.index.hold(id);
        Some(Hold(id))
    }

    /// `None` if it has been cleared.
    pub fn held(&self, hold: &Hold) -> Option<Held<'_>> {
        let block = Some(self.index.get(hold.0)).filter(|block| !block.is_hidden)?;
        let parent = block.parent.map(|parent| self.index.get(parent).key);
        let namespace = self.namespaces.get(block.namespace);
        Some(Held {
            namespace,
            parent: parent
                .or(self.transit.parent_of(hold.0))
                .filter(|&key| key != namespace.digest),
            extents: self.extents_of(hold.0),
        })
    }

    pub fn release(&mut self, hold: Hold) {
        self.index.release(hold.0);
    }

    pub(super) fn extents_of(&self, id: BlockId) -> Vec<Extent> {
        let (block, mut extents) = (self.index.get(id), Vec::new());
        let sizes = &self.namespaces.get(block.namespace).shard_bytes;
        for (slot, &bytes) in block.slots.iter().zip(sizes) {
            append_slot(&mut extents, slot, bytes);
        }
        extents
    }

    pub(super) fn note_completed(&mut self, id: BlockId) {
        self.note_change(id, true);
        let block = self.index.get(id);
        if let Some(completed) = self.completed.as_mut().filter(|_| !block.is_hidden) {
            completed.push(if self.transit.has(id) { transit_key(&block.key) } else { block.key });
        }
    }

    pub(super) fn note_change(&mut self, id: BlockId, is_hit: bool) {
        let Some(changes) = &mut self.changes else { return };
        let block = self.index.get(id);
        if block.is_complete() && !block.is_hidden && !self.transit.has(id) {
            changes.push((block.key, is_hit));
        }
    }
}
