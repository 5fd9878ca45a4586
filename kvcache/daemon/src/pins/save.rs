//! Keeps the file of pins equal to the daemon's pins.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use kvcache_core::PinnedPrefix;
use kvcache_tier::Settings;

use super::file;
use crate::state::State;
use crate::state::pins::SavedPin;
use crate::thread::on_a_thread;

/// A hung disk delays an operator's call for this long.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn path(state: &State) -> Option<PathBuf> {
    let disk = state.tiers.iter().map(|tier| &tier.settings).find_map(Settings::as_disk)?;
    Some(disk.folder.join(file::NAME))
}

/// Writes the file, after reading it if nothing has yet. A failure costs no pin while the daemon runs.
pub(crate) async fn save(state: &State) {
    let Some(path) = path(state) else { return };
    let outcome = tokio::time::timeout(TIMEOUT, update(state, path.clone())).await;
    let outcome = outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    let fault = outcome.err().map(|error| format!("cannot update {}: {error}", path.display()));
    let earlier = std::mem::replace(&mut *state.pins.fault.lock(), fault.clone());
    if let (None, Some(fault)) = (earlier, fault) {
        tracing::warn!("changes to pins will not outlast a restart: {fault}");
    }
}

async fn update(state: &State, path: PathBuf) -> io::Result<()> {
    // The thread owns the lock, so that a write that hangs cannot overtake a later one.
    let mut lock = Arc::clone(&state.pins.file).lock_owned().await;
    if !state.pins.has_read_file() {
        // A folder that has not opened may be unmounted, or another daemon's.
        if state.tiers.local().any(|tier| !tier.is_open() && !tier.is_opening()) {
            return Err(io::Error::other("the disk tier is not open"));
        }
        let path = path.clone();
        let (mut found, returned) = on_a_thread(move || Ok((file::read(&path)?, lock))).await?;
        lock = returned;
        let changed = state.pins.changed_before_read.lock().take().unwrap_or_default();
        // After a takeover, the cache has its pins already.
        let held = state.cache.lock().pin_names();
        found.retain(|pin| !changed.contains(&pin.name) && !held.contains(&pin.name));
        state.pins.waiting.lock().extend(found.into_iter().map(|pin| (pin.name, pin)));
    }
    // Waiting pins are taken first, so that one which is restored meanwhile is not left out.
    let mut pins = state.pins.waiting.lock().clone();
    for_each_held(state, |held| _ = pins.insert(held.name, saved_form(state, held))).await;
    let pins: Vec<_> = pins.into_values().collect();
    on_a_thread(move || file::write(&path, &pins).map(|()| drop(lock))).await
}

/// Visits the cache's pins, and lets other calls run between them.
pub(super) async fn for_each_held(state: &State, mut visit: impl FnMut(PinnedPrefix)) {
    let names = state.cache.lock().pin_names();
    for name in names {
        let held = state.cache.lock().pinned_prefix(&name);
        held.into_iter().for_each(&mut visit);
        tokio::task::yield_now().await;
    }
}

fn saved_form(state: &State, held: PinnedPrefix) -> SavedPin {
    let parts = held.parts.into_iter().map(|(namespace, keys)| (namespace.digest, keys));
    let expires = SystemTime::now() + held.expires.saturating_sub(state.uptime());
    SavedPin { name: held.name, expires, parts: parts.collect() }
}
