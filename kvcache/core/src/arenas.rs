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

    pub fn close_segment(&mut self, segment: u32, bytes: u32) {
        self.by_node[self.arena_of_segment[segment as usize]].1.close_segment(segment, bytes);
    }

    pub fn is_in_closed_segment(&self, slot: &[Extent]) -> bool {
        let arena = |segment: u32| &self.by_node[self.arena_of_segment[segment as usize]].1;
        slot.iter().any(|extent| arena(extent.segment).is_closed(extent.segment))
    }

    /// As [`Allocator::occupy`].
    pub fn occupy(&mut self, used: &[Extent]) -> Option<()> {
        self.by_node.iter_mut().try_for_each(|(_, arena)| arena.occupy(used))?;
        let bytes: u64 = used.iter().map(|extent| u64::from(extent.len)).sum();
        (bytes == self.total_bytes() - self.free_bytes()).then_some(())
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
