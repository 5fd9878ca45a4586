//! Adds to the DRAM pool a segment at a time, so that serving starts before all of it is there.

use std::sync::{Arc, Weak};
use std::time::Instant;

use kvcache_core::ByteSize;
use kvcache_transfer::{PageKind, Segment};

use crate::error::Error;
use crate::pool::{SegmentPlan, plan_segments};
use crate::state::State;

/// Adds the first segment now, and the rest from a thread that ends with the daemon.
pub(crate) fn allocate_pool(state: &Arc<State>) -> Result<(), Error> {
    let (mut growth, nodes) = (Growth::new(), state.pool.borrow().nodes.clone());
    let guard = state.resizing.clone().try_lock_owned();
    if !nodes.is_empty() {
        tracing::info!("the DRAM pool is shared equally between NUMA nodes {nodes:?}");
    }
    let mut plans = plan_segments(state.dram().0, &nodes).into_iter();
    plans.next().map(|first| growth.add(state, first)).transpose().map_err(Error::Allocate)?;
    let state = Arc::downgrade(state);
    (std::thread::Builder::new().name("kvcache-pool".into()))
        .spawn(move || {
            growth.finish(&state, plans);
            drop(guard);
        })
        .map_err(Error::Allocate)?;
    Ok(())
}

/// Grows the pool by `bytes`, on the caller's thread.
pub(crate) fn add(state: &State, bytes: u64) -> std::io::Result<()> {
    let (mut growth, nodes) = (Growth::new(), state.pool.borrow().nodes.clone());
    plan_segments(bytes, &nodes).into_iter().try_for_each(|plan| growth.add(state, plan))
}

struct Growth {
    started: Instant,
    ready: u64,
    /// The smallest kind of page that any segment has got.
    pages: PageKind,
    refused: Option<u32>,
}

impl Growth {
    fn new() -> Self {
        Self { started: Instant::now(), ready: 0, pages: PageKind::ReservedHuge, refused: None }
    }

    fn add(&mut self, state: &State, (bytes, wanted): SegmentPlan) -> std::io::Result<()> {
        let segment = Segment::create_near(bytes as usize, wanted)?;
        let node = segment.node();
        (self.ready, self.pages) = (self.ready + bytes, self.pages.min(segment.pages()));
        self.refused = self.refused.or(wanted.filter(|_| node.is_none()));
        // Clients get a segment before any lease can name it.
        state.pool.send_modify(|pool| pool.segments.push(Arc::new(segment)));
        state.cache.lock().add_segment_on(bytes as u32, node);
        Ok(())
    }

    fn finish(mut self, state: &Weak<State>, plans: impl Iterator<Item = SegmentPlan>) {
        for plan in plans {
            let Some(state) = state.upgrade() else { return };
            if let Err(error) = self.add(&state, plan) {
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
