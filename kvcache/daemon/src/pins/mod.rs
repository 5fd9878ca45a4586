//! Makes pins outlast a restart, if the daemon has a disk tier.
//!
//! The cache holds the pins, and a file in the disk tier's folder mirrors them. A daemon that starts
//! reads that file once, and each pin in it waits until its blocks are back in the pool.

mod file;
mod list;
mod restore;
mod save;

use std::sync::Arc;
use std::time::Duration;

use kvcache_core::Key;
use kvcache_proto::v1;
use kvcache_tier::Selection;
use tokio::time::Instant;

pub(crate) use self::list::list;
use self::save::save;
use crate::state::State;

const TICK: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Pinned blocks are marked as used each time that the disk has evicted this fraction of its blocks.
const TOUCH_DIVISOR: u64 = 8;
/// They are also checked this long after any eviction, since the disk may evict a whole segment.
const TOUCH_INTERVAL: Duration = Duration::from_secs(30);

/// Does the background work, and never returns if there is a disk tier.
pub(crate) async fn run(state: &Arc<State>) {
    let Some(disk) = state.tiers.local().next() else { return };
    save(state).await;
    let mut last_touch = None;
    loop {
        if restore::restore(state).await {
            last_touch = None;
            save(state).await;
        } else if state.pins.fault.lock().is_some() {
            tokio::time::sleep(RETRY_PAUSE).await;
            save(state).await;
        }
        let v1::Tier { blocks, evicted_blocks, .. } = disk.report();
        let is_due = last_touch.is_none_or(|(at, evicted_before): (Instant, u64)| {
            let allowed = if at.elapsed() < TOUCH_INTERVAL { blocks / TOUCH_DIVISOR } else { 0 };
            evicted_blocks.saturating_sub(evicted_before) > allowed
        });
        if is_due && disk.can_write() {
            let names = state.cache.lock().pin_names();
            keep_on_disk(state, names).await;
            last_touch = Some((Instant::now(), evicted_blocks));
        }
        tokio::time::sleep(TICK).await;
    }
}

/// Call this as soon as a call has set or ended the pin.
pub(crate) async fn after_change(state: &Arc<State>, name: Key) {
    state.pins.supersede(name);
    let state = Arc::clone(state);
    // This is a task of its own, so that the pin is saved even if the caller hangs up.
    let saving =
        tokio::spawn(async move { tokio::join!(save(&state), keep_on_disk(&state, [name])) });
    let _ = tokio::time::timeout(save::TIMEOUT, saving).await;
}

/// Call this as soon as the cache has dropped the selected pins.
pub(crate) async fn after_clear(state: &State, selection: &Selection) {
    if !state.pins.has_read_file() {
        save(state).await;
    }
    state.pins.waiting.lock().retain(|_, pin| match selection {
        Selection::All => false,
        Selection::Namespaces(digests) => !pin.parts.iter().any(|(own, _)| digests.contains(own)),
    });
    save(state).await;
}

/// The disk evicts by last use, and knows nothing of pins. So their blocks are marked as used, and
/// any that it has lost are written again.
async fn keep_on_disk(state: &State, names: impl IntoIterator<Item = Key>) {
    let Some(disk) = state.tiers.local().find(|tier| tier.can_write()) else { return };
    for name in names {
        let Some(pin) = state.cache.lock().pinned_prefix(&name) else { continue };
        for (namespace, keys) in pin.parts {
            let lost = disk.backend.touch(&namespace, &keys).await;
            disk.enqueue(&mut state.cache.lock(), &lost);
        }
    }
}
