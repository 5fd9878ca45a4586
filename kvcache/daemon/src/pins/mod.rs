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
use kvcache_tier::Selection;
use tokio::time::Instant;

pub(crate) use self::list::list;
use self::save::save;
use crate::state::State;

const TICK: Duration = Duration::from_millis(250);
/// This limits the writes that keep pinned blocks on a disk that is evicting.
const TOUCH_INTERVAL: Duration = Duration::from_secs(5);

/// Does the background work, and never returns if there is a disk tier.
pub(crate) async fn run(state: &Arc<State>) {
    let Some(disk) = state.tiers.local().next() else { return };
    save(state).await;
    let (mut evicted, mut next_touch) = (None, Instant::now());
    loop {
        if restore::restore(state).await || state.pins.fault.lock().is_some() {
            save(state).await;
        }
        if disk.can_write() && Instant::now() >= next_touch {
            let evicted_now = Some(disk.backend.usage().evicted_blocks);
            if std::mem::replace(&mut evicted, evicted_now) != evicted_now {
                let names = state.cache.lock().pin_names();
                keep_on_disk(state, names).await;
                next_touch = Instant::now() + TOUCH_INTERVAL;
            }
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
    // The first save reads the file, if nothing has done so yet.
    save(state).await;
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
