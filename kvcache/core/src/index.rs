//! The tree of cached blocks.
//!
//! Invariant: a block's parent is in the index for as long as the block is. So only leaves can be
//! evicted, holding a block protects its whole prefix, and using one refreshes its whole prefix.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;
use smallvec::SmallVec;

use crate::allocator::Slot;
use crate::candidates::Candidates;
use crate::eviction::{NodeId, Rank, Score, Scorer};
use crate::namespace::NamespaceId;
use crate::{Key, Policy};

/// Growing a table stops the daemon while it rehashes; many small ones keep that pause short.
const TABLES: usize = 256;

pub(crate) type BlockId = u32;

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
    /// It has been cleared, so no key finds it. It goes when its last hold does.
    pub is_hidden: bool,
    /// A lower tier is writing all of its shards.
    pub is_filling: bool,
    pub namespace: NamespaceId,
    pub slots: SmallVec<[Slot; 1]>,
    pub committed: Shards,
    pub writing: Shards,
    /// Where the history has it. Kept right only for a leaf, which passes it up as it goes.
    pub history_node: NodeId,
    /// Children, leases and hints. A block with none is evictable.
    holds: u32,
    pub last_used: u64,
}

impl Block {
    /// It has one hold, and no slots yet.
    pub fn held(key: Key, parent: Option<BlockId>, namespace: NamespaceId) -> Self {
        Self {
            key,
            parent,
            is_sparse: false,
            is_hidden: false,
            is_filling: false,
            namespace,
            slots: SmallVec::new(),
            committed: Shards::default(),
            writing: Shards::default(),
            history_node: NodeId::default(),
            holds: 1,
            last_used: 0,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.committed.len() == self.slots.len()
    }

    pub fn holds(&self) -> u32 {
        self.holds
    }

    /// Nothing is stored in it, and nothing depends on it.
    pub fn is_unused(&self) -> bool {
        self.holds == 0 && self.committed.len() == 0
    }
}

#[derive(Debug)]
pub(crate) struct Index {
    blocks: Slab<Block>,
    tables: Vec<HashTable<BlockId>>,
    hasher: DefaultHashBuilder,
    /// Blocks without holds.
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

    /// Those that are not sparse.
    pub fn chained_blocks(&self) -> usize {
        self.len() - self.sparse_blocks
    }

    pub fn mark_sparse(&mut self, id: BlockId) {
        let was_sparse = std::mem::replace(&mut self.get_mut(id).is_sparse, true);
        self.sparse_blocks += usize::from(!was_sparse);
    }

    /// So that this many more can be added with no table rehashed.
    pub fn reserve(&mut self, blocks: usize) {
        self.blocks.reserve_exact(blocks);
        let rehash = |&id: &BlockId| self.hasher.hash_one(self.blocks[id as usize].key);
        self.tables.iter_mut().for_each(|table| table.reserve(blocks / TABLES * 9 / 8, rehash));
    }

    /// Reserves in an empty index, and touches the memory.
    pub fn prefault(&mut self, blocks: usize) {
        self.reserve(blocks);
        (0..blocks).for_each(|_| _ = self.insert_unlisted(Block::held(Key::default(), None, 0)));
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
    pub fn lineage(&self, tip: BlockId) -> impl Iterator<Item = &Block> {
        std::iter::successors(Some(self.get(tip)), |block| Some(self.get(block.parent?)))
    }

    /// The `len` blocks that end at `tip`, in order.
    pub fn run(&self, tip: BlockId, len: usize) -> Vec<BlockId> {
        let lineage = std::iter::successors(Some(tip), |&id| self.get(id).parent);
        let mut run: Vec<_> = lineage.take(len).collect();
        run.reverse();
        run
    }

    /// Adds a block that starts with one hold. The caller's hold on `parent` becomes the child's.
    pub fn insert_held(
        &mut self,
        key: Key,
        parent: Option<BlockId>,
        namespace: NamespaceId,
        slots: SmallVec<[Slot; 1]>,
        history_node: NodeId,
    ) -> BlockId {
        let id = self.insert_unlisted(Block {
            slots,
            history_node,
            ..Block::held(key, parent, namespace)
        });
        self.list(id, &key);
        id
    }

    /// No key finds it until [`Self::list_all`].
    pub fn insert_unlisted(&mut self, block: Block) -> BlockId {
        self.blocks.insert(block) as BlockId
    }

    /// For an index with no block listed. In a pass of their own, the tables' cache misses overlap.
    pub fn list_all(&mut self) {
        for id in 0..self.len() as BlockId {
            if let Some(&Block { key, is_hidden: false, .. }) = self.try_get(id) {
                self.list(id, &key);
            }
        }
    }

    pub fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holds == 0 {
            self.evictable.remove(id, block.namespace, block.last_used);
        }
        block.holds += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.holds -= 1;
        if block.holds == 0 {
            self.evictable.insert(id, block.namespace, block.last_used);
        }
    }

    /// Makes a block, and with it its prefix, the most recently used.
    pub fn touch(&mut self, id: BlockId) {
        self.hold(id);
        self.uses += 1;
        self.get_mut(id).last_used = self.uses;
        self.release(id);
    }

    /// For a block that the caller holds.
    pub fn restore_last_use(&mut self, id: BlockId, last_used: u64) {
        self.get_mut(id).last_used = last_used;
        self.uses = self.uses.max(last_used);
    }

    pub fn hide(&mut self, id: BlockId) {
        self.get_mut(id).is_hidden = true;
        let key = self.get(id).key;
        self.unlist(id, &key);
    }

    /// Call before [`Self::oldest_of`].
    pub fn sort_by_namespace(&mut self) {
        self.evictable.sort_by_namespace(|id| self.blocks[id as usize].namespace);
    }

    /// The least recently used block of these that could be evicted.
    pub fn oldest_of(&self, namespaces: impl Iterator<Item = NamespaceId>) -> Option<BlockId> {
        namespaces.filter_map(|id| self.evictable.oldest_of(id)).min().map(|(_, id)| id)
    }

    /// Ranks the blocks that have become evictable, and `others` of the rest.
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

    /// Whether `parent`, which only the caller holds, ranks as its last child did.
    pub fn goes_with(&self, parent: BlockId, child: &Block) -> bool {
        let parent = self.get(parent);
        (parent.holds, parent.last_used, parent.history_node)
            == (1, child.last_used, child.history_node)
    }

    /// Removes a block that only the caller holds. Its hold on its parent becomes the caller's.
    pub fn remove_held(&mut self, id: BlockId, scorer: &Scorer) -> Block {
        let block = self.blocks.remove(id as usize);
        debug_assert_eq!(block.holds, 1);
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
        // The table itself uses the lowest and the highest bits.
        ((hash >> 40) as usize % TABLES, hash)
    }
}
