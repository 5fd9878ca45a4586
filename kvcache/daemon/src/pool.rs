//! Allocates the DRAM pool a segment at a time, so that serving starts before it is all there.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Instant;

use kvcache_core::{ByteSize, Extent};
use kvcache_transfer::{PageKind, Segment, Span, numa};

use crate::state::State;
use crate::{Error, memory_limit};

pub(crate) const POOL_MIN: ByteSize = ByteSize(64 << 10);
pub(crate) const PAGE_BYTES: u64 = 4096;
/// Small, since start-up waits for it.
const FIRST_SEGMENT_BYTES: u64 = 128 << 20;
/// GPU drivers pin one segment a call, and some kernels limit the size of that call.
const SEGMENT_BYTES: u64 = 1 << 30;
const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// A segment's size, and the NUMA node that it should be on.
type Part = (u64, Option<u32>);

#[derive(Debug)]
pub(crate) struct Pool {
    pub capacity: ByteSize,
    /// The NUMA nodes that share it.
    pub nodes: Vec<u32>,
    pub segments: Vec<Arc<Segment>>,
    /// Segments that a smaller pool has given up. One page stands in for each, to keep the numbers.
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

    /// Whether it has segments that it is giving up.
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

/// Returns it in whole pages.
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

/// Equal shares of the nodes, which take turns.
fn divide(dram: u64, nodes: &[u32]) -> Vec<Part> {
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

/// Adds the first segment now, and the rest from a thread that ends with the daemon.
pub(crate) fn start_filling(state: &Arc<State>) -> Result<(), Error> {
    let (mut filling, nodes) = (Filling::new(), state.pool.borrow().nodes.clone());
    let shape = state.reshaping.clone().try_lock_owned();
    if !nodes.is_empty() {
        tracing::info!("the DRAM pool is shared equally between NUMA nodes {nodes:?}");
    }
    let mut parts = divide(state.dram().0, &nodes).into_iter();
    parts.next().map(|first| filling.add(state, first)).transpose().map_err(Error::Allocate)?;
    let state = Arc::downgrade(state);
    (std::thread::Builder::new().name("kvcache-pool".into()))
        .spawn(move || {
            filling.finish(&state, parts);
            drop(shape);
        })
        .map_err(Error::Allocate)?;
    Ok(())
}

/// Adds this much on the caller's thread.
pub(crate) fn add(state: &State, bytes: u64) -> std::io::Result<()> {
    let (mut filling, nodes) = (Filling::new(), state.pool.borrow().nodes.clone());
    divide(bytes, &nodes).into_iter().try_for_each(|part| filling.add(state, part))
}

struct Filling {
    started: Instant,
    ready: u64,
    /// The worst kind so far.
    pages: PageKind,
    refused: Option<u32>,
}

impl Filling {
    fn new() -> Self {
        Self { started: Instant::now(), ready: 0, pages: PageKind::ReservedHuge, refused: None }
    }

    fn add(&mut self, state: &State, (bytes, wanted): Part) -> std::io::Result<()> {
        let segment = Segment::create_near(bytes as usize, wanted)?;
        let node = segment.node();
        (self.ready, self.pages) = (self.ready + bytes, self.pages.min(segment.pages()));
        self.refused = self.refused.or(wanted.filter(|_| node.is_none()));
        // Clients get a segment before any lease can name it.
        state.pool.send_modify(|pool| pool.segments.push(Arc::new(segment)));
        state.cache.lock().add_segment_on(bytes as u32, node);
        Ok(())
    }

    fn finish(mut self, state: &Weak<State>, parts: impl Iterator<Item = Part>) {
        for part in parts {
            let Some(state) = state.upgrade() else { return };
            if let Err(error) = self.add(&state, part) {
                let (ready, wanted) = (ByteSize(self.ready), state.dram());
                return tracing::warn!("the DRAM pool stays at {ready} of {wanted}: {error}");
            }
        }
        if let Some(node) = self.refused {
            tracing::warn!(
                "the kernel refused to place memory on NUMA node {node}: give the daemon \
                 CAP_SYS_NICE, or name the nodes that it may use with --numa-nodes"
            );
        }
        let (ready, seconds) = (ByteSize(self.ready), self.started.elapsed().as_secs_f64());
        tracing::info!("DRAM pool ready: {ready} on {}, in {seconds:.1} s", self.pages);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_take_turns_and_get_equal_shares() {
        let mib = |parts: Vec<Part>| parts.iter().map(|p| (p.0 >> 20, p.1)).collect::<Vec<_>>();
        assert_eq!(mib(divide(1200 << 20, &[])), [(128, None), (1024, None), (48, None)]);
        let expected = [(128, Some(1)), (1024, Some(3)), (1024, Some(1)), (176, Some(3))];
        assert_eq!(mib(divide(2400 << 20, &[1, 3])), [&expected[..], &[(48, Some(1))]].concat());
        assert_eq!(divide(65_536, &[0, 1]), [(65_536, Some(0))]);
    }
}
