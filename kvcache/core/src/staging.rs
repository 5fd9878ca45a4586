//! The staging area: blocks that pass through the pool on their way to or from a lower tier.
//!
//! This is how a prefix is stored and loaded if it is larger than the pool, or if eviction declines
//! to keep it. A staged block has slots and leases like any other. But it has no parent, and only
//! this type's own table finds it, so the index's chains never have gaps.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;

use crate::ids::BlockId;
use crate::index::Shards;
use crate::key::Key;

/// How long a staged block waits for the ranks that have yet to write or read it.
const LIFETIME: Duration = Duration::from_secs(2);

/// Each direction has its own budget of space, called its window, so that stores never keep a load
/// waiting for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    FromTier,
    ToTier,
}

#[derive(Debug)]
pub(crate) struct Staged {
    pub key: Key,
    pub direction: Direction,
    /// The block before this one in its chain, which a tier needs to know for a write.
    pub parent: Option<Key>,
    pub bytes: u64,
    pub expires: Duration,
    /// The shards that a rank has leased for reading.
    pub loaded: Shards,
}

/// How much of one direction's window is in use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Window {
    pub blocks: u64,
    pub bytes: u64,
}

/// The staging area holds one reference to each of its blocks.
#[derive(Debug, Default)]
pub(crate) struct Staging {
    blocks: HashMap<BlockId, Staged>,
    by_key: HashMap<Key, BlockId>,
    pub oldest_first: VecDeque<BlockId>,
    windows: [Window; 2],
}

impl Staging {
    /// The block that was last staged under this key.
    pub fn find(&self, key: &Key) -> Option<BlockId> {
        self.by_key.get(key).copied()
    }

    pub fn get(&self, id: BlockId) -> Option<&Staged> {
        self.blocks.get(&id)
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn window(&self, direction: Direction) -> Window {
        self.windows[direction as usize]
    }

    pub fn insert(
        &mut self,
        id: BlockId,
        key: Key,
        direction: Direction,
        parent: Option<Key>,
        bytes: u64,
        now: Duration,
    ) {
        let (expires, loaded) = (now + LIFETIME, Shards::default());
        self.blocks.insert(id, Staged { key, direction, parent, bytes, expires, loaded });
        self.oldest_first.push_back(id);
        let window = &mut self.windows[direction as usize];
        (window.blocks, window.bytes) = (window.blocks + 1, window.bytes + bytes);
    }

    /// Lets [`Self::find`] find the block. Any earlier one with this key must have been cleared.
    pub fn list(&mut self, key: Key, id: BlockId) {
        self.by_key.insert(key, id);
    }

    /// The caller takes the block out of `oldest_first`.
    pub fn remove(&mut self, id: BlockId) {
        let Some(Staged { key, direction, bytes, .. }) = self.blocks.remove(&id) else { return };
        if self.find(&key) == Some(id) {
            self.by_key.remove(&key);
        }
        let window = &mut self.windows[direction as usize];
        (window.blocks, window.bytes) = (window.blocks - 1, window.bytes - bytes);
    }

    /// Restarts the block's lifetime, if it is staged.
    pub fn renew(&mut self, id: BlockId, now: Duration) {
        self.blocks.entry(id).and_modify(|staged| staged.expires = now + LIFETIME);
    }

    pub fn note_load(&mut self, id: BlockId, shard: usize) {
        self.blocks.entry(id).and_modify(|staged| staged.loaded.insert(shard));
    }
}
