//! What the daemon needs in order to copy blocks down to lower tiers, and to tell routers.

use super::Cache;
use crate::allocator::append_slot;
use crate::ids::BlockId;
use crate::{Extent, Key, Namespace};

/// A reference that keeps a block in memory until it is given to [`Cache::release`].
#[derive(Debug)]
#[must_use]
pub struct BlockRef(BlockId);

#[derive(Debug)]
pub struct BlockView<'a> {
    pub namespace: &'a Namespace,
    /// The block before it in a chain.
    pub parent: Option<Key>,
    /// Joined in order, these are its shards.
    pub extents: Vec<Extent>,
}

/// A block that became a hit in the pool, or stopped being one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: Key,
    pub is_present: bool,
}

impl Cache {
    /// The blocks that clients have completed since the last call, parents first. The first call
    /// starts the log.
    pub fn take_completed(&mut self) -> Vec<Key> {
        self.completed.replace(Vec::new()).unwrap_or_default()
    }

    /// The changes since the last call. The first call starts the log.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.changes.replace(Vec::new()).unwrap_or_default()
    }

    /// Returns the namespace of a block that is a hit, and the keys of its prefix, ending with its
    /// own. The keys start after the nearest ancestor for which `stops` is true.
    pub fn prefix_back_to(
        &self,
        key: &Key,
        mut stops: impl FnMut(&Key) -> bool,
    ) -> Option<(&Namespace, Vec<Key>)> {
        let id = self.hit(key)?;
        let ancestry = self.index.ancestry(id).map(|block| block.key);
        let mut keys: Vec<_> = ancestry.take_while(|key| !stops(key)).collect();
        keys.reverse();
        Some((self.namespaces.get(self.index.get(id).namespace), keys))
    }

    pub fn footprint(&self, block: &BlockRef) -> u64 {
        self.footprint_of(&[block.0])
    }

    /// References a complete block in the pool or the staging area.
    pub fn acquire(&mut self, key: &Key) -> Option<BlockRef> {
        let staged = || self.find_staged(key).filter(|&id| self.index.get(id).is_complete());
        let id = self.hit(key).or_else(staged)?;
        self.index.add_ref(id);
        Some(BlockRef(id))
    }

    /// Returns `None` if the block has been cleared.
    pub fn view(&self, &BlockRef(id): &BlockRef) -> Option<BlockView<'_>> {
        let block = Some(self.index.get(id)).filter(|_| !self.index.is_hidden(id))?;
        let namespace = self.namespaces.get(block.namespace);
        let parent = block.parent.map(|parent| self.index.get(parent).key);
        let parent = parent.or_else(|| self.staging.get(id)?.parent);
        let parent = parent.filter(|&key| key != namespace.digest);
        Some(BlockView { namespace, parent, extents: self.extents_of(id) })
    }

    pub fn release(&mut self, block: BlockRef) {
        self.index.release(block.0);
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
        if let Some(completed) = self.completed.as_mut().filter(|_| !self.index.is_hidden(id)) {
            completed.push(block.key);
        }
    }

    pub(super) fn note_change(&mut self, id: BlockId, is_present: bool) {
        let block = self.index.get(id);
        if self.changes.is_none() || !block.is_complete() || block.is_staged {
            return;
        }
        // A cleared block is reported when it is removed, unless it has been stored again by then.
        let change = Change { key: block.key, is_present };
        if !self.index.is_hidden(id) || !(is_present || self.has(&change.key)) {
            self.changes.iter_mut().for_each(|changes| changes.push(change));
        }
    }
}
