//! Grows and shrinks the DRAM pool while it serves.

mod grow;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::{ByteSize, Extent, Relocation};
use kvcache_transfer::{Segment, spans};

pub(crate) use self::grow::allocate_pool;
use crate::error::Error;
use crate::pool::{self, memory_limit};
use crate::state::State;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const EXTENTS_FREED_AT_ONCE: usize = 1024;

/// The caller must await this to its end.
pub(crate) async fn resize(state: Arc<State>, size: ByteSize) -> Result<ByteSize, Error> {
    let size = pool::check_size(size)?;
    let _guard = state.resizing.lock().await;
    let ready = state.cache.lock().pool_bytes();
    state.pool.send_modify(|pool| pool.capacity = size);
    let result = match size.0.checked_sub(ready) {
        Some(more) => grow(&state, more).await,
        None => shrink(&state, ready, size.0).await,
    };
    let size = ByteSize(state.cache.lock().pool_bytes());
    state.pool.send_modify(|pool| pool.capacity = size);
    tracing::info!("the DRAM pool has gone from {} to {size}", ByteSize(ready));
    result.map(|()| size)
}

async fn grow(state: &Arc<State>, bytes: u64) -> Result<(), Error> {
    let state = Arc::clone(state);
    in_the_background(move || grow::add(&state, bytes)).await
}

async fn in_the_background(
    work: impl FnOnce() -> std::io::Result<()> + Send + 'static,
) -> Result<(), Error> {
    let result = tokio::task::spawn_blocking(work).await;
    result.unwrap_or_else(|error| Err(error.into())).map_err(Error::Allocate)
}

/// Pinned blocks cannot be evicted, so they must fit in half of the pool at its smallest.
fn check_pins(state: &State, smallest_pool: u64) -> Result<(), Error> {
    let pinned = state.cache.lock().pinned_bytes();
    if pinned > smallest_pool / 2 { Err(Error::Pinned(ByteSize(pinned))) } else { Ok(()) }
}

/// Retires whole segments, the last first, and makes up any remainder with a new one.
async fn shrink(state: &Arc<State>, ready: u64, size: u64) -> Result<(), Error> {
    check_pins(state, size)?;
    let shared = state.pool.borrow().placeholder();
    let create = || Segment::create(pool::PAGE_BYTES as usize).map(Arc::new);
    let placeholder = shared.map_or_else(create, Ok).map_err(Error::Allocate)?;
    let (mut leaving, mut left) = (Vec::new(), ready);
    for (index, segment) in state.pool.borrow().in_use().rev() {
        if left > size {
            left -= segment.memory().size() as u64;
            leaving.push((index, Arc::clone(segment)));
        }
    }
    // If the host has room, the new segment is added first, so that blocks can move into it instead
    // of being evicted.
    let mut remainder = size - left;
    if memory_limit::check_pool_fits(Path::new("/"), ByteSize(ready + remainder)).is_ok() {
        grow(state, std::mem::take(&mut remainder)).await?;
    }
    check_pins(state, size - remainder)?;
    for (index, segment) in &leaving {
        state.cache.lock().close_segment(*index, segment.memory().size() as u32);
        tokio::task::yield_now().await;
    }
    let vacated = move_blocks_out(state).await;

    let last_lease = state.cache.lock().last_lease();
    let is_read = |(_, segment): &(u32, Arc<Segment>)| Arc::strong_count(segment.memory()) > 1;
    while state.cache.lock().has_lease_up_to(last_lease) || leaving.iter().any(is_read) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    for extents in vacated.chunks(EXTENTS_FREED_AT_ONCE) {
        state.cache.lock().free_vacated(extents);
        tokio::task::yield_now().await;
    }
    state.pool.send_modify(|pool| {
        for (index, _) in &leaving {
            pool.segments[*index as usize] = Arc::clone(&placeholder);
            pool.retired.push(*index);
        }
    });
    // A client that still maps a segment would otherwise keep its pages allocated.
    let discard = move || leaving.into_iter().try_for_each(|(_, segment)| segment.discard());
    in_the_background(discard).await?;
    grow(state, remainder).await
}

/// Returns the extents in open segments that the moved blocks have vacated.
async fn move_blocks_out(state: &State) -> Vec<Extent> {
    let mut vacated = Vec::new();
    loop {
        let mut pass = Relocation::default();
        while state.cache.lock().relocate(&mut pass, |from, to| {
            let pool = state.pool.borrow();
            spans::copy(&pool.spans(from), &pool.spans(to));
        }) {
            tokio::task::yield_now().await;
        }
        vacated.append(&mut pass.vacated);
        if pass.left == 0 {
            return vacated;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
