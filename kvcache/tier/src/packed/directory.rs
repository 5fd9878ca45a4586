//! What this host remembers of chains and packs. Forgetting any of it costs only requests or hits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::Key;
use kvcache_core::tables::SplitMap;

use super::format::{Header, Layout};

/// Each map keeps between one and two times this many blocks, which takes about 30 MiB in all.
const GENERATION_BLOCKS: usize = 1 << 17;
/// A header takes as much memory as this many of its blocks.
const HEADER_WEIGHT: usize = 6;
/// Few blocks and packs fail, so their maps are this many times smaller.
const FAILURE_WEIGHT: usize = 32;
/// A stretch between boundaries is practically never this many times as long as a full pack.
const STRETCH_PACKS_MAX: usize = 16;
/// After this time another host may have replaced a damaged pack.
const DAMAGE_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Directory {
    parents: Recent<Key>,
    /// Each header has the time at which the store was last seen to have its pack.
    headers: Recent<(Arc<Header>, Instant)>,
    /// The blocks that a read did not find, although a search may have counted on them.
    missing: Recent<()>,
    /// The packs that have a damaged block, and could not be deleted.
    damaged: Recent<Instant>,
}

impl Directory {
    pub fn link(&mut self, layout: &Layout, parent: &Key, key: &Key) {
        self.parents.insert(layout.seed(key), *parent, 1);
    }

    pub fn link_all(&mut self, layout: &Layout, keys: &[Key]) {
        keys.windows(2).for_each(|pair| self.link(layout, &pair[0], &pair[1]));
    }

    pub fn parent(&self, layout: &Layout, key: &Key) -> Option<Key> {
        self.parents.get(layout.seed(key)).copied()
    }

    /// The keys before `key`, back to the nearest boundary or as far as they are known.
    pub fn ancestors(&self, layout: &Layout, key: &Key) -> Vec<Key> {
        let parent = |key: &Key| self.parent(layout, key).filter(|_| !layout.is_boundary(key));
        let ancestors = std::iter::successors(parent(key), parent);
        let mut keys = Vec::from_iter(ancestors.take(STRETCH_PACKS_MAX * layout.blocks_max()));
        keys.reverse();
        keys
    }

    pub fn header(&self, layout: &Layout, first: &Key) -> Option<&(Arc<Header>, Instant)> {
        self.headers.get(layout.seed(first)).filter(|(header, _)| header.keys[0] == *first)
    }

    /// Notes that the store has this pack now.
    pub fn remember(&mut self, layout: &Layout, header: Arc<Header>) {
        if self.missing.is_used() {
            header.keys.iter().for_each(|key| self.missing.remove(layout.seed(key)));
        }
        // A lookup has usually linked these blocks already.
        if header.keys.last().is_some_and(|last| self.parent(layout, last).is_none()) {
            self.link_all(layout, &header.keys);
        }
        let (name, weight) = (layout.seed(&header.keys[0]), HEADER_WEIGHT + header.keys.len());
        self.damaged.remove(name);
        self.headers.insert(name, (header, Instant::now()), weight);
    }

    pub fn forget(&mut self, layout: &Layout, first: &Key) {
        self.headers.remove(layout.seed(first));
    }

    pub fn forget_packs(&mut self) {
        (self.headers, self.missing, self.damaged) = Default::default();
    }

    pub fn note_missing(&mut self, layout: &Layout, key: &Key) {
        self.missing.insert(layout.seed(key), (), FAILURE_WEIGHT);
    }

    pub fn is_any_missing(&self, layout: &Layout, keys: &[Key]) -> bool {
        self.missing.is_used()
            && keys.iter().any(|key| self.missing.get(layout.seed(key)).is_some())
    }

    pub fn note_damaged(&mut self, layout: &Layout, first: &Key) {
        self.damaged.insert(layout.seed(first), Instant::now(), FAILURE_WEIGHT);
    }

    pub fn is_damaged(&self, layout: &Layout, first: &Key) -> bool {
        self.damaged.get(layout.seed(first)).is_some_and(|since| since.elapsed() < DAMAGE_LIFETIME)
    }
}

/// A map that drops its older half whenever the newer one is full.
struct Recent<V> {
    newer: SplitMap<u64, V>,
    older: SplitMap<u64, V>,
    /// The weight of the newer half.
    weight: usize,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self { newer: SplitMap::default(), older: SplitMap::default(), weight: 0 }
    }
}

impl<V> Recent<V> {
    fn is_used(&self) -> bool {
        self.weight > 0
    }

    fn get(&self, key: u64) -> Option<&V> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    fn insert(&mut self, key: u64, value: V, weight: usize) {
        if self.weight >= GENERATION_BLOCKS {
            (self.older, self.weight) = (std::mem::take(&mut self.newer), 0);
        }
        if self.newer.insert(key, value).is_none() {
            self.weight += weight;
        }
    }

    fn remove(&mut self, key: u64) {
        self.newer.remove(&key);
        self.older.remove(&key);
    }
}
