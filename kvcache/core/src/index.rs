//! The tree of cached blocks.
//!
//! Invariant: a block's parent is in the index for as long as the block is. So only leaves can be
//! evicted, a reference to a block protects its whole prefix, and a use of it counts for that
//! prefix.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;
use smallvec::SmallVec;

use crate::allocator::Slot;
use crate::candidates::Candidates;
use crate::eviction::{NodeId, Rank, Score, Scorer};
use crate::ids::{BlockId, NamespaceId};
use crate::tables::{TABLES, table_of};
use crate::{Key, Policy};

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
    /// The block has been cleared, so no key finds it. It is removed with its last reference.
    pub is_hidden: bool,
    /// The daemon is reading all of its shards from a lower tier.
    pub is_filling: bool,
    pub namespace: NamespaceId,
    pub slots: SmallVec<[Slot; 1]>,
    pub committed: Shards,
    pub writing: Shards,
    /// The block's node in eviction's history. Only a leaf's is current; its parent inherits it.
    pub history_node: NodeId,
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
}

#[derive(Debug)]
pub(crate) struct Index {
    blocks: Slab<Block>,
    tables: Vec<HashTable<BlockId>>,
    hasher: DefaultHashBuilder,
    /// The blocks that have no references.
    evictable: Candidates,
    uses: u64,
    sparse_blocks: usize,
}

impl Index {
    pub fn new(policy: Policy) -> Self {
        Self {
            blocks: Slab::new(),
            tables: vec![HashTable::new(); TABLES],
            hasher: DefaultHashBuilder::default(),
            evictable: Candidates::new(policy),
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
        let rehash = |&id: &BlockId| self.hasher.hash_one(self.blocks[id as usize].key);
        self.tables.iter_mut().for_each(|table| table.reserve(blocks / TABLES * 9 / 8, rehash));
    }

    /// Reserves room in an empty index, and writes to it so that the kernel provides the pages.
    pub fn prefault(&mut self, blocks: usize) {
        self.reserve(blocks);
        (0..blocks).for_each(|_| _ = self.insert_unlisted(Block::new(Key::default(), None, 0)));
        self.blocks.clear();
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

    pub fn iter(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        self.blocks.iter().map(|(id, block)| (id as BlockId, block))
    }

    pub fn find(&self, key: &Key) -> Option<BlockId> {
        let (table, hash) = self.locate(key);
        self.tables[table].find(hash, |&id| self.get(id).key == *key).copied()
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
        self.blocks.insert(block) as BlockId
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
            self.evictable.remove(id, block.namespace, block.last_used);
        }
        block.ref_count += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.ref_count == 0 {
            self.evictable.insert(id, block.namespace, block.last_used);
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

    /// Starts to keep the order that [`Self::oldest_of`] needs.
    pub fn sort_by_namespace(&mut self) {
        self.evictable.sort_by_namespace(|id| self.blocks[id as usize].namespace);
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

    pub fn next_victim(&mut self, scorer: &Scorer) -> Option<(Score, BlockId)> {
        self.rank(scorer, 0);
        self.evictable.first(scorer.leader())
    }

    /// Whether `parent` has no reference but the caller's, and ranks the same as its evicted child.
    pub fn is_evicted_with(&self, parent: BlockId, child: &Block) -> bool {
        let parent = self.get(parent);
        (parent.ref_count, parent.last_used, parent.history_node)
            == (1, child.last_used, child.history_node)
    }

    /// Removes a block that only the caller references. The caller then references its parent.
    pub fn remove(&mut self, id: BlockId, scorer: &Scorer) -> Block {
        let block = self.blocks.remove(id as usize);
        debug_assert_eq!(block.ref_count, 1);
        self.sparse_blocks -= usize::from(block.is_sparse);
        self.unlist(id, &block.key);
        if let Some(parent) = block.parent {
            // Every use of a child was a use of its parent too.
            let parent = self.get_mut(parent);
            parent.last_used = block.last_used.max(parent.last_used);
            parent.history_node =
                scorer.node_before(block.history_node, &block.key).unwrap_or(parent.history_node);
        }
        block
    }

    fn list(&mut self, id: BlockId, key: &Key) {
        let (table, hash) = self.locate(key);
        let rehash = |&id: &BlockId| self.hasher.hash_one(self.blocks[id as usize].key);
        self.tables[table].insert_unique(hash, id, rehash);
    }

    fn unlist(&mut self, id: BlockId, key: &Key) {
        let (table, hash) = self.locate(key);
        if let Ok(entry) = self.tables[table].find_entry(hash, |&other| other == id) {
            entry.remove();
        }
    }

    fn locate(&self, key: &Key) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        (table_of(hash), hash)
    }
}
