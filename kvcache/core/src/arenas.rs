//! The DRAM pool's space, kept apart by NUMA node so that a shard can be placed near its GPU.

use crate::Extent;
use crate::allocator::{Allocator, Slot};

#[derive(Debug, Default)]
pub(crate) struct Arenas {
    by_node: Vec<(Option<u32>, Allocator)>,
    arena_of_segment: Vec<usize>,
}

impl Arenas {
    pub fn add_segment(&mut self, bytes: u32, node: Option<u32>) {
        let arena = self.by_node.iter().position(|(own, _)| *own == node).unwrap_or_else(|| {
            self.by_node.push((node, Allocator::default()));
            self.by_node.len() - 1
        });
        self.by_node[arena].1.add_segment(self.arena_of_segment.len() as u32, bytes);
        self.arena_of_segment.push(arena);
    }

    /// On `node` if it has room. Far memory is still much faster than computing again.
    pub fn allocate(&mut self, bytes: u32, node: Option<u32>) -> Option<Slot> {
        let near = self.by_node.iter_mut().find(|(own, _)| *own == node);
        near.and_then(|(_, arena)| arena.allocate(bytes)).or_else(|| {
            let mut far = self.by_node.iter_mut().filter(|(own, _)| *own != node);
            far.find_map(|(_, arena)| arena.allocate(bytes))
        })
    }

    pub fn free(&mut self, slot: &[Extent]) {
        if let Some(first) = slot.first() {
            self.by_node[self.arena_of_segment[first.segment as usize]].1.free(slot);
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.by_node.iter().map(|(_, arena)| arena.total_bytes()).sum()
    }

    pub fn free_bytes(&self) -> u64 {
        self.by_node.iter().map(|(_, arena)| arena.free_bytes()).sum()
    }
}
