//! A radix tree of recently looked-up prompts, whether or not the pool still holds their blocks.
//!
//! It stores an 8-byte fingerprint of each key. The tree only informs eviction, so a collision, or
//! keys that do not form a chain, can cost hits but never change what a hit returns.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::FixedState;
use slab::Slab;

use super::features::Features;
use super::recency::Recency;
use crate::Key;
use crate::tables::SplitMap;

type Fingerprint = u64;
/// A node's slot in the tree, which is reused once the node is removed.
pub(super) type NodeIndex = u32;

/// The seed is fixed, so that replaying a trace gives the same result each time.
fn fingerprint(key: &Key) -> Fingerprint {
    FixedState::default().hash_one(key)
}

/// A weak reference to a node: once the node is removed it resolves to nothing, even if its slot is
/// reused. The default refers to no node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct NodeId {
    index: NodeIndex,
    /// Tells apart the nodes that have used one slot. It is never zero for a real node.
    generation: u32,
}

/// A run of consecutive blocks that prompts have used together.
#[derive(Debug)]
pub(super) struct RadixNode {
    /// One for each block. A node has at least one.
    fingerprints: Vec<Fingerprint>,
    pub parent: Option<NodeIndex>,
    pub children: u32,
    generation: u32,
    last_used: u64,
    pub features: Features,
    /// Its last block has been offered to the pool.
    pub was_stored: bool,
    /// How many of its leading blocks may be more than one growing context's.
    pub shared_blocks: usize,
    /// No lookup had its last block before that was stored, so a model generated it.
    pub ends_in_reply: bool,
}

impl RadixNode {
    pub fn len(&self) -> usize {
        self.fingerprints.len()
    }

    pub fn last_used(&self) -> u64 {
        self.last_used
    }

    pub fn starts_with(&self, key: &Key) -> bool {
        self.fingerprints.first() == Some(&fingerprint(key))
    }

    pub fn ends_with(&self, key: &Key) -> bool {
        self.fingerprints.last() == Some(&fingerprint(key))
    }
}

#[derive(Debug, Default)]
pub(super) struct History {
    nodes: Slab<RadixNode>,
    by_first_block: SplitMap<Fingerprint, NodeIndex>,
    /// The nodes without children, least recently used first.
    leaves: BTreeSet<(u64, NodeIndex)>,
    blocks: usize,
    recency: Recency,
    last_generation: u32,
}

impl History {
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn block_count(&self) -> usize {
        self.blocks
    }

    pub fn blocks_used_since(&self, tick: u64) -> usize {
        self.recency.used_since(tick)
    }

    pub fn id(&self, index: NodeIndex) -> NodeId {
        NodeId { index, generation: self[index].generation }
    }

    pub fn resolve(&self, NodeId { index, generation }: NodeId) -> Option<NodeIndex> {
        self.nodes.get(index as usize).filter(|node| node.generation == generation).map(|_| index)
    }

    pub fn starting_with(&self, key: &Key) -> Option<NodeIndex> {
        self.by_first_block.get(&fingerprint(key)).copied()
    }

    /// The nodes that `keys` pass through, and how many blocks of the last node they match.
    pub fn match_prefix(&self, mut keys: &[Key]) -> (Vec<NodeIndex>, usize) {
        let (mut path, mut shared) = (Vec::new(), 0);
        while let Some(id) = keys.first().and_then(|key| self.starting_with(key))
            && self[id].parent == path.last().copied()
        {
            let fingerprints = &self[id].fingerprints;
            // Each key hashes all before it, so a binary search finds the first mismatch.
            let mut mismatch = fingerprints.len().min(keys.len());
            shared = 1;
            while shared < mismatch {
                let middle = (shared + mismatch) / 2;
                if fingerprints[middle] == fingerprint(&keys[middle]) {
                    shared = middle + 1;
                } else {
                    mismatch = middle;
                }
            }
            path.push(id);
            if shared < fingerprints.len() {
                break;
            }
            keys = &keys[shared..];
        }
        (path, shared)
    }

    /// Adds a leaf. `keys` must not be empty.
    pub fn add(&mut self, parent: Option<NodeIndex>, keys: &[Key], last_used: u64) -> NodeIndex {
        if let Some(parent) = parent {
            self.leaves.remove(&(self[parent].last_used, parent));
            self[parent].children += 1;
        }
        self.blocks += keys.len();
        self.recency.add(last_used, keys.len());
        let id = self.insert(keys.iter().map(fingerprint).collect(), parent, last_used);
        self.leaves.insert((last_used, id));
        id
    }

    pub fn extend(&mut self, id: NodeIndex, keys: &[Key]) {
        self[id].fingerprints.extend(keys.iter().map(fingerprint));
        self.blocks += keys.len();
        self.recency.add(self[id].last_used, keys.len());
    }

    /// Moves the first `len` blocks of `tail` into a new parent node, and returns that parent.
    pub fn split(&mut self, tail: NodeIndex, len: usize) -> NodeIndex {
        let rest = self[tail].fingerprints.split_off(len);
        self.by_first_block.insert(rest[0], tail);
        let mut fingerprints = std::mem::replace(&mut self[tail].fingerprints, rest);
        fingerprints.shrink_to_fit();
        let head = self.insert(fingerprints, self[tail].parent, self[tail].last_used);
        (self[head].children, self[head].features) = (1, self[tail].features);
        self[head].was_stored = self[tail].was_stored;
        self[head].shared_blocks = self[tail].shared_blocks.min(len);
        self[tail].shared_blocks -= self[head].shared_blocks;
        self[tail].parent = Some(head);
        head
    }

    /// Moves the blocks of `head` into `tail`, its only child.
    pub fn merge(&mut self, head: NodeIndex, tail: NodeIndex) {
        let RadixNode { mut fingerprints, parent, last_used, shared_blocks, .. } =
            self.nodes.remove(head as usize);
        self.recency.remove(last_used, fingerprints.len());
        self.recency.add(self[tail].last_used, fingerprints.len());
        self[tail].shared_blocks = match self[tail].shared_blocks {
            0 => shared_blocks,
            own => fingerprints.len() + own,
        };
        self.unindex(self[tail].fingerprints[0], tail);
        self.by_first_block.insert(fingerprints[0], tail);
        fingerprints.append(&mut self[tail].fingerprints);
        (self[tail].fingerprints, self[tail].parent) = (fingerprints, parent);
    }

    pub fn touch(&mut self, id: NodeIndex, now: u64) {
        let before = std::mem::replace(&mut self[id].last_used, now);
        self.recency.remove(before, self[id].len());
        self.recency.add(now, self[id].len());
        if self[id].children == 0 {
            self.leaves.remove(&(before, id));
            self.leaves.insert((now, id));
        }
    }

    pub fn oldest_leaf(&self) -> Option<NodeIndex> {
        self.leaves.first().map(|&(_, id)| id)
    }

    pub fn remove(&mut self, leaf: NodeIndex) -> RadixNode {
        let node = self.nodes.remove(leaf as usize);
        self.leaves.remove(&(node.last_used, leaf));
        self.unindex(node.fingerprints[0], leaf);
        self.blocks -= node.len();
        self.recency.remove(node.last_used, node.len());
        if let Some(parent) = node.parent {
            self[parent].children -= 1;
            if self[parent].children == 0 {
                self.leaves.insert((self[parent].last_used, parent));
            }
        }
        node
    }

    fn insert(
        &mut self,
        fingerprints: Vec<Fingerprint>,
        parent: Option<NodeIndex>,
        last_used: u64,
    ) -> NodeIndex {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        let (first, generation, features) =
            (fingerprints[0], self.last_generation, Features::default());
        let node = RadixNode {
            fingerprints,
            parent,
            children: 0,
            generation,
            last_used,
            features,
            was_stored: false,
            shared_blocks: 0,
            ends_in_reply: false,
        };
        let id = self.nodes.insert(node) as NodeIndex;
        self.by_first_block.insert(first, id);
        id
    }

    /// Removes the node's entry in `by_first_block`, unless a colliding node has replaced it.
    fn unindex(&mut self, first: Fingerprint, id: NodeIndex) {
        if self.by_first_block.get(&first) == Some(&id) {
            self.by_first_block.remove(&first);
        }
    }
}

impl Index<NodeIndex> for History {
    type Output = RadixNode;

    fn index(&self, id: NodeIndex) -> &RadixNode {
        &self.nodes[id as usize]
    }
}

impl IndexMut<NodeIndex> for History {
    fn index_mut(&mut self, id: NodeIndex) -> &mut RadixNode {
        &mut self.nodes[id as usize]
    }
}
