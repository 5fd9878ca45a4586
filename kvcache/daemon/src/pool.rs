//! Allocates the DRAM pool a segment at a time, so that serving starts before it is all there.

use std::sync::{Arc, Weak};
use std::time::Instant;

use kvcache_core::ByteSize;
use kvcache_transfer::{PageKind, Segment};

use crate::Error;
use crate::state::State;

pub(crate) const POOL_MIN: ByteSize = ByteSize(64 << 10);
/// Small, since start-up waits for it.
const FIRST_SEGMENT_BYTES: u64 = 128 << 20;
/// GPU drivers pin one segment a call, and some kernels limit the size of that call.
const SEGMENT_BYTES: u64 = 1 << 30;

/// Adds the first segment now, and the rest from a thread that ends with the daemon.
pub(crate) fn start_filling(state: &Arc<State>) -> Result<(), Error> {
    let started = Instant::now();
    let first = state.dram.0.min(FIRST_SEGMENT_BYTES);
    let pages = add_segment(state, first).map_err(Error::Allocate)?;
    let state = Arc::downgrade(state);
    (std::thread::Builder::new().name("kvcache-pool".into()))
        .spawn(move || fill(&state, first, pages, started))
        .map_err(Error::Allocate)?;
    Ok(())
}

fn fill(state: &Weak<State>, mut ready: u64, mut pages: PageKind, started: Instant) {
    while let Some(state) = state.upgrade() {
        let bytes = (state.dram.0 - ready).min(SEGMENT_BYTES);
        if bytes == 0 {
            let seconds = started.elapsed().as_secs_f64();
            return tracing::info!("DRAM pool ready: {} on {pages}, in {seconds:.1} s", state.dram);
        }
        match add_segment(&state, bytes) {
            Ok(kind) => (ready, pages) = (ready + bytes, pages.min(kind)),
            Err(error) => {
                let (ready, wanted) = (ByteSize(ready), state.dram);
                return tracing::warn!("the DRAM pool stays at {ready} of {wanted}: {error}");
            }
        }
    }
}

fn add_segment(state: &State, bytes: u64) -> std::io::Result<PageKind> {
    let segment = Segment::create(bytes as usize)?;
    let pages = segment.pages();
    // Clients get a segment before any lease can name it.
    state.segments.send_modify(|segments| segments.push(Arc::new(segment)));
    state.cache.lock().add_segment(bytes as u32);
    Ok(pages)
}
