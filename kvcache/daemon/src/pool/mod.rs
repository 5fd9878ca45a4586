//! The memory that the daemon shares with its clients: the DRAM pool here, and the HBM pools.

pub mod hbm;
pub mod memory_limit;

use std::path::Path;
use std::sync::Arc;

use kvcache_core::{ByteSize, Extent};
use kvcache_transfer::{Segment, Span, numa};

use crate::error::Error;
use crate::settings::POOL_MIN;

pub(crate) const PAGE_BYTES: u64 = 4096;
/// The first segment is small, since start-up waits for it.
const FIRST_SEGMENT_BYTES: u64 = 128 << 20;
/// GPU drivers pin one segment a call, and some kernels limit the size of that call.
const SEGMENT_BYTES: u64 = 1 << 30;
const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// A segment's size, and the NUMA node that it should be on.
pub(crate) type SegmentPlan = (u64, Option<u32>);

#[derive(Debug)]
pub(crate) struct Pool {
    pub capacity: ByteSize,
    /// The NUMA nodes over which the pool is spread.
    pub nodes: Vec<u32>,
    pub segments: Vec<Arc<Segment>>,
    /// The segments given up by shrinking. A placeholder replaces each, so the rest keep their
    /// numbers.
    pub retired: Vec<u32>,
}

impl Pool {
    pub fn new(capacity: ByteSize, nodes: Vec<u32>) -> Self {
        Self { capacity, nodes, segments: Vec::new(), retired: Vec::new() }
    }

    pub fn in_use(&self) -> impl DoubleEndedIterator<Item = (u32, &Arc<Segment>)> {
        let numbered = self.segments.iter().enumerate().map(|(index, own)| (index as u32, own));
        numbered.filter(|(index, _)| !self.retired.contains(index))
    }

    /// The page that stands in for every retired segment, if there is one yet.
    pub fn placeholder(&self) -> Option<Arc<Segment>> {
        self.retired.iter().find_map(|&index| self.segments.get(index as usize)).cloned()
    }

    /// Whether the pool still has segments that it is giving up.
    pub fn is_shrinking(&self) -> bool {
        self.in_use().map(|(_, own)| own.memory().size() as u64).sum::<u64>() > self.capacity.0
    }

    pub fn spans(&self, extents: &[Extent]) -> Vec<Span> {
        let span = |extent: &Extent| Span {
            memory: Arc::clone(self.segments[extent.segment as usize].memory()),
            offset: extent.offset as usize,
            len: extent.len as usize,
        };
        extents.iter().map(span).collect()
    }
}

/// Returns the size rounded down to whole pages, if the host has room for it.
pub(crate) fn check_size(dram: ByteSize) -> Result<ByteSize, Error> {
    if dram < POOL_MIN {
        return Err(Error::PoolTooSmall(dram));
    }
    let dram = ByteSize(dram.0 / PAGE_BYTES * PAGE_BYTES);
    memory_limit::check_pool_fits(Path::new("/"), dram).map(|()| dram)
}

/// The nodes that `wanted` names, or else the GPUs'. On a host of one node there is no choice.
pub(crate) fn choose_nodes(wanted: &[u32]) -> Result<Vec<u32>, Error> {
    let known = numa::memory_nodes();
    if let Some(&node) = wanted.iter().find(|node| !known.contains(node)) {
        return Err(Error::NoSuchNode { node, known });
    }
    let wanted = if wanted.is_empty() && known.len() > 1 { &numa::gpu_nodes() } else { wanted };
    Ok(known.into_iter().filter(|node| wanted.contains(node)).collect())
}

/// Divides the pool into segments, with an equal share for each NUMA node, in alternating order.
pub(crate) fn plan_segments(dram: u64, nodes: &[u32]) -> Vec<SegmentPlan> {
    let share = dram.div_ceil(nodes.len().max(1) as u64).next_multiple_of(HUGE_PAGE_BYTES);
    let mut room = vec![share; nodes.len().max(1)];
    let (mut parts, mut left) = (Vec::new(), dram);
    for turn in (0..room.len()).cycle() {
        let most = if parts.is_empty() { FIRST_SEGMENT_BYTES } else { SEGMENT_BYTES };
        match most.min(room[turn]).min(left) {
            0 if left == 0 => break,
            0 => {}
            bytes => {
                (room[turn], left) = (room[turn] - bytes, left - bytes);
                parts.push((bytes, nodes.get(turn).copied()));
            }
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_take_turns_and_get_equal_shares() {
        let mib =
            |parts: Vec<SegmentPlan>| parts.iter().map(|p| (p.0 >> 20, p.1)).collect::<Vec<_>>();
        assert_eq!(mib(plan_segments(1200 << 20, &[])), [(128, None), (1024, None), (48, None)]);
        let expected = [(128, Some(1)), (1024, Some(3)), (1024, Some(1)), (176, Some(3))];
        assert_eq!(
            mib(plan_segments(2400 << 20, &[1, 3])),
            [&expected[..], &[(48, Some(1))]].concat()
        );
        assert_eq!(plan_segments(65_536, &[0, 1]), [(65_536, Some(0))]);
    }
}
