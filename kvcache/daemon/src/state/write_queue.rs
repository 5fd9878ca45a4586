//! The blocks that wait to be written to one tier, parents first.
//!
//! While the tier keeps up, the queue has a reference to each block, which keeps it in the pool.
//! Once the tier falls behind, the references are released, and a block is written only if it is
//! still there when its turn comes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvcache_core::tables::SplitMap;
use kvcache_core::{BlockRef, Cache, Key};

const REFERENCE_LIFETIME: Duration = Duration::from_secs(5);
const BLOCKS_MAX: u64 = 1 << 20;
const RELEASED_AT_ONCE: usize = 4096;

#[derive(Debug)]
struct Referenced {
    key: Key,
    /// This is `None` for a block that came after the tier fell behind.
    block: Option<BlockRef>,
    bytes: u64,
    since: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct WriteQueue {
    /// These are written before the referenced ones.
    unreferenced: VecDeque<Key>,
    referenced: VecDeque<Referenced>,
    pub referenced_bytes: u64,
    /// The number of blocks that the writer has taken, and has yet to finish.
    in_flight: u64,
    /// The keys of all of the above, so that no block is queued twice.
    members: SplitMap<Key, ()>,
}

impl WriteQueue {
    pub fn len(&self) -> u64 {
        (self.unreferenced.len() + self.referenced.len()) as u64 + self.in_flight
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.members.get(key).is_some()
    }

    pub fn is_behind(&self) -> bool {
        !self.unreferenced.is_empty()
    }

    pub fn has_waited_too_long(&self) -> bool {
        self.referenced.front().is_some_and(|first| first.since.elapsed() > REFERENCE_LIFETIME)
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.unreferenced.iter().copied().chain(self.referenced.iter().map(|entry| entry.key))
    }

    /// Returns how many keys were dropped because the queue is full.
    pub fn push_back(&mut self, cache: &mut Cache, keys: &[Key]) -> u64 {
        let room = BLOCKS_MAX.saturating_sub(self.len()) as usize;
        let (taken, dropped) = keys.split_at(room.min(keys.len()));
        let now = Instant::now();
        for &key in taken {
            if self.members.insert(key, ()).is_some() {
                continue;
            }
            if !self.is_behind() {
                let entry = self.reference(cache, key, now);
                self.referenced.extend(entry);
            } else if self.referenced.is_empty() {
                self.unreferenced.push_back(key);
            } else {
                self.referenced.push_back(Referenced { key, block: None, bytes: 0, since: now });
            }
        }
        dropped.len() as u64
    }

    /// Has these blocks written next, even those that are also queued further back.
    pub fn push_front(&mut self, cache: &mut Cache, keys: &[Key]) {
        let now = Instant::now();
        for &key in keys.iter().rev() {
            self.members.insert(key, ());
            if self.is_behind() {
                self.unreferenced.push_front(key);
            } else if let Some(entry) = self.reference(cache, key, now) {
                self.referenced.push_front(entry);
            }
        }
    }

    /// Puts back blocks whose write has failed. The tier then counts as behind.
    pub fn retry(&mut self, cache: &mut Cache, keys: &[Key]) {
        for &key in keys.iter().rev() {
            self.members.insert(key, ());
            self.unreferenced.push_front(key);
        }
        self.release_some(cache);
    }

    /// Takes the next key, with a reference unless its block has been evicted. The caller must pass
    /// the key to [`Self::finish`].
    pub fn pop(&mut self, cache: &mut Cache) -> Option<(Key, Option<BlockRef>)> {
        let next = match self.unreferenced.pop_front() {
            Some(key) => (key, cache.acquire(&key)),
            None => {
                let Referenced { key, block, bytes, .. } = self.referenced.pop_front()?;
                self.referenced_bytes -= bytes;
                (key, block.or_else(|| cache.acquire(&key)))
            }
        };
        self.in_flight += 1;
        Some(next)
    }

    pub fn finish(&mut self, key: &Key) {
        self.in_flight -= 1;
        self.members.remove(key);
    }

    /// Releases the oldest references, after which the tier counts as behind. Returns whether any
    /// are left.
    pub fn release_some(&mut self, cache: &mut Cache) -> bool {
        let count = self.referenced.len().min(RELEASED_AT_ONCE);
        for Referenced { key, block, bytes, .. } in self.referenced.drain(..count) {
            block.into_iter().for_each(|block| cache.release(block));
            self.referenced_bytes -= bytes;
            self.unreferenced.push_back(key);
        }
        !self.referenced.is_empty()
    }

    fn reference(&mut self, cache: &mut Cache, key: Key, since: Instant) -> Option<Referenced> {
        let Some(block) = cache.acquire(&key) else {
            self.members.remove(&key);
            return None;
        };
        let bytes = cache.footprint(&block);
        self.referenced_bytes += bytes;
        Some(Referenced { key, block: Some(block), bytes, since })
    }
}
