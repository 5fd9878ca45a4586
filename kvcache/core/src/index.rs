//! The tree of cached blocks.
//!
//! Invariant: a block's parent is in the index for as long as the block is. So only leaves can be
//! evicted, a reference to a block protects its whole prefix, and a use of it counts for that
//! prefix.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;
use smallvec::SmallVec;

use crate::allocator::Slot;
use crate::candidates::{Candidate, Candidates};
use crate::children::Children;
use crate::eviction::{NodeId, Rank, Score, Scorer};
use crate::ids::{BlockId, EngineId, NO_ENGINE, NamespaceId};
use crate::tables::{TABLES, capacity_of, table_of};
use crate::{Key, Policy};

/// The ends of this many finished contexts are remembered, to be evicted first.
const FINISHED_MAX: usize = 256;
/// Under LRU, one eviction passes over at most this many retained blocks.
const RETAINED_SKIPPED_MAX: usize = 4096;

/// A set of a block's shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Shards(pub u64);

impl Shards {
    /// `count` is from 1 to 64.
    pub fn all(count: usize) -> Self {
        Self(u64::MAX >> (u64::BITS as usize - count))
    }

    pub fn contains(self, shard: usize) -> bool {
        self.0 >> shard & 1 == 1
    }

    pub fn insert(&mut self, shard: usize) {
        self.0 |= 1 << shard;
    }

    pub fn remove(&mut self, shard: usize) {
        self.0 &= !(1 << shard);
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }
}

#[derive(Debug)]
pub(crate) struct Block {
    pub key: Key,
    pub parent: Option<BlockId>,
    pub is_sparse: bool,
    /// The block is in the [staging area](crate::staging), so this index does not find it by key.
    pub is_staged: bool,
    /// No key finds the block, and it is removed with its last reference. See [`Index::is_hidden`].
    pub is_hidden: bool,
    /// The daemon is reading all of its shards from a lower tier.
    pub is_filling: bool,
    pub namespace: NamespaceId,
    pub slots: SmallVec<[Slot; 1]>,
    pub committed: Shards,
    pub writing: Shards,
    /// The block's node in eviction's history. Only a leaf's is current; its parent inherits it.
    pub history_node: NodeId,
    /// The engine that last said that it has the block too.
    pub engine: EngineId,
    /// References come from children, leases, hints and pins. A block with none can be evicted.
    ref_count: u32,
    pub last_used: u64,
}

impl Block {
    /// The new block has one reference, and no slots yet.
    pub fn new(key: Key, parent: Option<BlockId>, namespace: NamespaceId) -> Self {
        Self {
            key,
            parent,
            is_sparse: false,
            is_staged: false,
            is_hidden: false,
            is_filling: false,
            namespace,
            slots: SmallVec::new(),
            committed: Shards::default(),
            writing: Shards::default(),
            history_node: NodeId::default(),
            engine: NO_ENGINE,
            ref_count: 1,
            last_used: 0,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.committed.len() == self.slots.len()
    }

    pub fn ref_count(&self) -> u32 {
        self.ref_count
    }

    /// Whether nothing is stored in the block, and nothing depends on it.
    pub fn is_unused(&self) -> bool {
        self.ref_count == 0 && self.committed.len() == 0
    }

    fn candidate(&self, id: BlockId) -> Candidate {
        Candidate { id, namespace: self.namespace, engine: self.engine, last_used: self.last_used }
    }
}

/// A table holds half of each key's hash, so that it can grow without reading any block.
#[derive(Clone, Copy, Debug)]
struct Entry {
    id: BlockId,
    half_hash: u32,
}

/// A table uses the lowest bits of a hash and the highest, so both come from the stored half.
fn widen(half_hash: u32) -> u64 {
    u64::from(half_hash) << 32 | u64::from(half_hash)
}

#[derive(Debug)]
pub(crate) struct Index {
    blocks: Slab<Block>,
    tables: Vec<HashTable<Entry>>,
    hasher: DefaultHashBuilder,
    children: Children,
    /// The namespaces that have been cleared, and still have blocks.
    cleared: BTreeSet<NamespaceId>,
    last_engine: EngineId,
    /// The blocks that have no references.
    evictable: Candidates,
    /// The last blocks of finished contexts. An entry is out of date if its block is not finished.
    finished: VecDeque<BlockId>,
    uses: u64,
    sparse_blocks: usize,
}

impl Index {
    pub fn new(policy: Policy) -> Self {
        Self {
            blocks: Slab::new(),
            tables: vec![HashTable::new(); TABLES],
            hasher: DefaultHashBuilder::default(),
            children: Children::default(),
            cleared: BTreeSet::new(),
            last_engine: NO_ENGINE,
            evictable: Candidates::new(policy),
            finished: VecDeque::new(),
            uses: 0,
            sparse_blocks: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// The number of blocks that are not sparse.
    pub fn chained_blocks(&self) -> usize {
        self.len() - self.sparse_blocks
    }

    pub fn mark_sparse(&mut self, id: BlockId) {
        let was_sparse = std::mem::replace(&mut self.get_mut(id).is_sparse, true);
        self.sparse_blocks += usize::from(!was_sparse);
    }

    /// Makes room for this many more blocks, so that adding them rehashes no table.
    pub fn reserve(&mut self, blocks: usize) {
        self.blocks.reserve_exact(blocks);
        for (number, table) in self.tables.iter_mut().enumerate() {
            table.reserve(capacity_of(number, blocks), |entry| widen(entry.half_hash));
        }
    }

    pub fn is_full(&self) -> bool {
        self.len() >= BlockId::MAX as usize
    }

    pub fn get(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    pub fn get_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    pub fn try_get(&self, id: BlockId) -> Option<&Block> {
        self.blocks.get(id as usize)
    }

    /// Every id is below this.
    pub fn id_limit(&self) -> usize {
        self.blocks.capacity()
    }

    pub fn find(&self, key: &Key) -> Option<BlockId> {
        let (table, half_hash) = self.locate(key);
        let is_it = |block: &Block| block.key == *key && !self.cleared.contains(&block.namespace);
        let matches = |entry: &Entry| entry.half_hash == half_hash && is_it(self.get(entry.id));
        self.tables[table].find(widen(half_hash), matches).map(|entry| entry.id)
    }

    /// The length and last block of the leading run of `keys` whose blocks pass `test`.
    /// A block may pass only if its parent does, which is what allows a binary search.
    pub fn longest_prefix(
        &self,
        keys: &[Key],
        test: impl Fn(&Block) -> bool,
    ) -> Option<(usize, BlockId)> {
        let passing = |key: &Key| self.find(key).filter(|&id| test(self.get(id)));
        let len = keys.partition_point(|key| passing(key).is_some());
        Some((len, passing(keys[..len].last()?)?))
    }

    /// `tip` and then its ancestors, nearest first.
    pub fn ancestry(&self, tip: BlockId) -> impl Iterator<Item = &Block> {
        std::iter::successors(Some(self.get(tip)), |block| Some(self.get(block.parent?)))
    }

    pub fn children(&self, parent: BlockId) -> impl Iterator<Item = BlockId> {
        self.children.of(parent)
    }

    /// The `len` blocks that end at `tip`, in order.
    pub fn run(&self, tip: BlockId, len: usize) -> Vec<BlockId> {
        let ancestry = std::iter::successors(Some(tip), |&id| self.get(id).parent);
        let mut run: Vec<_> = ancestry.take(len).collect();
        run.reverse();
        run
    }

    /// The caller's reference to the block's parent becomes the block's own.
    pub fn insert(&mut self, block: Block) -> BlockId {
        let key = block.key;
        let id = self.insert_unlisted(block);
        self.list(id, &key);
        id
    }

    /// Adds a block without entering its key into the tables.
    pub fn insert_unlisted(&mut self, block: Block) -> BlockId {
        let (parent, id) = (block.parent, self.blocks.insert(block) as BlockId);
        parent.inspect(|&parent| self.children.add(parent, id));
        id
    }

    /// Enters all keys into empty tables. One pass lets the CPU overlap its cache misses.
    pub fn list_all(&mut self) {
        for id in 0..self.len() as BlockId {
            if let Some(&Block { key, is_hidden: false, is_staged: false, .. }) = self.try_get(id) {
                self.list(id, &key);
            }
        }
    }

    pub fn add_ref(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(block.candidate(id));
        }
        block.ref_count += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.ref_count == 0 {
            self.evictable.insert(block.candidate(id));
        }
    }

    /// Makes a block, and with it its prefix, the most recently used.
    pub fn touch(&mut self, id: BlockId) {
        self.add_ref(id);
        self.uses += 1;
        self.get_mut(id).last_used = self.uses;
        self.release(id);
    }

    /// The caller must have a reference to the block.
    pub fn restore_last_use(&mut self, id: BlockId, last_used: u64) {
        self.get_mut(id).last_used = last_used;
        self.uses = self.uses.max(last_used);
    }

    pub fn hide(&mut self, id: BlockId) {
        self.get_mut(id).is_hidden = true;
        let key = self.get(id).key;
        self.unlist(id, &key);
    }

    /// Hides all of a namespace's blocks at once.
    pub fn hide_namespace(&mut self, namespace: NamespaceId) {
        self.cleared.insert(namespace);
    }

    /// Call this once a namespace has no blocks, since another may then get its id.
    pub fn forget_namespace(&mut self, namespace: NamespaceId) {
        self.cleared.remove(&namespace);
    }

    /// Whether no key finds the block, because it or its whole namespace is hidden.
    pub fn is_hidden(&self, id: BlockId) -> bool {
        self.get(id).is_hidden || self.cleared.contains(&self.get(id).namespace)
    }

    /// Any block of a cleared namespace that has no references.
    pub fn cleared_leaf(&self) -> Option<BlockId> {
        self.cleared.iter().find_map(|&id| self.evictable.oldest_of(id)).map(|(_, id)| id)
    }

    pub fn add_engine(&mut self) -> EngineId {
        self.last_engine = self.last_engine.checked_add(1).unwrap_or(NO_ENGINE + 1);
        self.evictable.add_engine(self.last_engine);
        self.last_engine
    }

    pub fn remove_engine(&mut self, engine: EngineId) {
        self.evictable.remove_engine(engine);
    }

    pub fn set_engine(&mut self, id: BlockId, engine: EngineId) {
        self.add_ref(id);
        self.get_mut(id).engine = engine;
        self.release(id);
    }

    /// Whether an engine has the block too, as far as is known.
    pub fn is_duplicate(&self, id: BlockId) -> bool {
        self.evictable.has_engine(self.get(id).engine)
    }

    /// The least recently used block of these namespaces that could be evicted.
    pub fn oldest_of(&self, namespaces: impl Iterator<Item = NamespaceId>) -> Option<BlockId> {
        namespaces.filter_map(|id| self.evictable.oldest_of(id)).min().map(|(_, id)| id)
    }

    /// Scores the blocks that have become evictable, and scores this many `others` again.
    pub fn rank(&mut self, scorer: &Scorer, others: usize) {
        self.evictable.rank(others, |id| {
            let block = &self.blocks[id as usize];
            Rank { score: scorer.score(block.history_node), last_used: block.last_used }
        });
    }

    /// Call this when the block has become the end of a context that is retained or finished.
    pub fn rank_again(&mut self, id: BlockId, scorer: &Scorer) {
        self.add_ref(id);
        self.release(id);
        self.note_if_finished(id, scorer);
    }

    pub fn note_if_finished(&mut self, id: BlockId, scorer: &Scorer) {
        if scorer.is_finished(self.get(id).history_node) {
            self.finished.truncate(FINISHED_MAX - 1);
            self.finished.push_front(id);
        }
    }

    /// Cleared blocks come first, then finished ones, then duplicates, and then the others in the
    /// policy's order.
    pub fn next_victim(&mut self, scorer: &Scorer) -> Option<(Score, BlockId)> {
        let is_finished = |own: &Block| scorer.is_finished(own.history_node);
        self.finished.retain(|&id| self.blocks.get(id as usize).is_some_and(is_finished));
        let may_go = |id| !scorer.keeps_duplicates(self.get(id).history_node);
        let may_be_free = |&id: &BlockId| self.try_get(id).is_some_and(|own| own.ref_count == 0);
        let first = (self.cleared_leaf())
            .or_else(|| self.finished.iter().copied().find(may_be_free))
            .or_else(|| self.evictable.oldest_duplicate(may_go));
        if let Some(id) = first {
            return Some((Score::default(), id));
        }
        if scorer.leader() == Policy::Lru {
            self.skip_retained(scorer);
        }
        self.rank(scorer, 0);
        self.evictable.first(scorer.leader())
    }

    /// LRU ignores scores, so a retained block counts as just used when its turn comes.
    fn skip_retained(&mut self, scorer: &Scorer) {
        let uses_before = self.uses;
        for _ in 0..RETAINED_SKIPPED_MAX {
            let oldest = self.evictable.first(Policy::Lru).map(|(_, id)| (id, self.get(id)));
            match oldest {
                Some((id, own))
                    if own.last_used <= uses_before && scorer.is_retained(own.history_node) =>
                {
                    self.touch(id)
                }
                _ => return,
            }
        }
    }

    /// Whether `parent` has no reference but the caller's, and ranks the same as its evicted child.
    pub fn is_evicted_with(&self, parent: BlockId, child: &Block) -> bool {
        let parent = self.get(parent);
        (parent.ref_count, parent.last_used, parent.history_node, parent.engine)
            == (1, child.last_used, child.history_node, child.engine)
    }

    /// Removes a block that only the caller references. The caller then references its parent.
    pub fn remove(&mut self, id: BlockId, scorer: &Scorer) -> Block {
        let block = self.blocks.remove(id as usize);
        debug_assert_eq!(block.ref_count, 1);
        self.sparse_blocks -= usize::from(block.is_sparse);
        self.unlist(id, &block.key);
        if let Some(parent) = block.parent {
            self.children.remove(parent, id);
            // Every use of a child was a use of its parent too.
            let own = self.get_mut(parent);
            own.last_used = block.last_used.max(own.last_used);
            own.history_node =
                scorer.node_before(block.history_node, &block.key).unwrap_or(own.history_node);
            // The parent is now the end of any finished context that ended here.
            self.finished.iter_mut().filter(|end| **end == id).for_each(|end| *end = parent);
        }
        block
    }

    fn list(&mut self, id: BlockId, key: &Key) {
        let (table, half_hash) = self.locate(key);
        let entry = Entry { id, half_hash };
        self.tables[table].insert_unique(widen(half_hash), entry, |own| widen(own.half_hash));
    }

    fn unlist(&mut self, id: BlockId, key: &Key) {
        let (table, half_hash) = self.locate(key);
        if let Ok(entry) = self.tables[table].find_entry(widen(half_hash), |own| own.id == id) {
            entry.remove();
        }
    }

    fn locate(&self, key: &Key) -> (usize, u32) {
        let hash = self.hasher.hash_one(key);
        (table_of(hash), hash as u32)
    }
}
