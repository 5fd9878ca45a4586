//! The DRAM pool's space, divided so that each rank's shards lie together and near its GPU.
//!
//! A rank pins the segments that it uses, at a cost in its GPU's memory. So each NUMA node's space
//! is divided into stripes, and the ranks of an engine prefer different ones.

use crate::allocator::{Allocator, Slot};
use crate::{Extent, Namespace};

/// This gives each GPU of a large host a stripe of its own.
const STRIPES: usize = 8;
/// New segments go to one stripe until it has grown by this much, and then to the next. A slot
/// cannot span stripes, so this exceeds the largest slot.
const TURN_BYTES: u64 = 4 << 30;

/// The space of one stripe on one NUMA node.
#[derive(Debug)]
struct Arena {
    node: Option<u32>,
    stripe: usize,
    /// This includes closed segments, so that shrinking does not change which stripe grows next.
    added_bytes: u64,
    allocator: Allocator,
}

/// Where a shard would best go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Preference {
    node: Option<u32>,
    /// The shard's position among the block's shards on that node, and the number of those.
    position: usize,
    shards: usize,
}

impl Preference {
    pub fn of(namespace: &Namespace, shard: usize) -> Self {
        let node_of = |shard| namespace.shard_nodes.get(shard).copied().flatten();
        let node = node_of(shard);
        let on_node = |end| (0..end).filter(|&other| node_of(other) == node).count();
        Self { node, position: on_node(shard), shards: on_node(namespace.shard_bytes.len()) }
    }

    /// How well an arena suits the shard. Lower is better.
    fn distance(self, arena: &Arena) -> usize {
        let stripes = self.shards.clamp(1, STRIPES);
        2 * usize::from(arena.node != self.node)
            + usize::from(arena.stripe % stripes != self.position % stripes)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Arenas {
    arenas: Vec<Arena>,
    arena_of_segment: Vec<usize>,
}

impl Arenas {
    pub fn add_segment(&mut self, bytes: u32, node: Option<u32>) {
        let on_node = self.arenas.iter().filter(|arena| arena.node == node);
        let stripe =
            (on_node.map(|own| own.added_bytes).sum::<u64>() / TURN_BYTES) as usize % STRIPES;
        let known = self.arenas.iter().position(|own| (own.node, own.stripe) == (node, stripe));
        let index = known.unwrap_or_else(|| {
            self.arenas.push(Arena {
                node,
                stripe,
                added_bytes: 0,
                allocator: Allocator::default(),
            });
            self.arenas.len() - 1
        });
        self.arenas[index].added_bytes += u64::from(bytes);
        self.arenas[index].allocator.add_segment(self.arena_of_segment.len() as u32, bytes);
        self.arena_of_segment.push(index);
    }

    pub fn close_segment(&mut self, segment: u32, bytes: u32) {
        self.arenas[self.arena_of_segment[segment as usize]]
            .allocator
            .close_segment(segment, bytes);
    }

    pub fn is_in_closed_segment(&self, slot: &[Extent]) -> bool {
        let arena = |segment: u32| &self.arenas[self.arena_of_segment[segment as usize]].allocator;
        slot.iter().any(|extent| arena(extent.segment).is_closed(extent.segment))
    }

    /// See [`Allocator::occupy`].
    pub fn occupy(&mut self, used: &[Extent]) -> Option<()> {
        self.arenas.iter_mut().try_for_each(|arena| arena.allocator.occupy(used))?;
        let bytes: u64 = used.iter().map(|extent| u64::from(extent.len)).sum();
        (bytes == self.total_bytes() - self.free_bytes()).then_some(())
    }

    /// Uses the best arena that has room. Even another node's memory is faster than a new prefill.
    pub fn allocate(&mut self, bytes: u32, preference: Preference) -> Option<Slot> {
        (0..4).find_map(|distance| {
            let may_fit = |arena: &&mut Arena| arena.allocator.free_bytes() >= u64::from(bytes);
            (self.arenas.iter_mut().filter(may_fit))
                .filter(|arena| preference.distance(arena) == distance)
                .find_map(|arena| arena.allocator.allocate(bytes))
        })
    }

    /// A slot that another daemon handed over may lie in several stripes.
    pub fn free(&mut self, slot: &[Extent]) {
        for &extent in slot {
            self.arenas[self.arena_of_segment[extent.segment as usize]].allocator.free(&[extent]);
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.allocator.total_bytes()).sum()
    }

    pub fn free_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.allocator.free_bytes()).sum()
    }
}
