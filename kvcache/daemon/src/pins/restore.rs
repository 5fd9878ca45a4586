//! Reads the blocks of saved pins back into the pool after a restart, and pins them again.

use std::sync::Arc;

use kvcache_core::Key;

use crate::mover::prefetch::prefetch;
use crate::state::State;
use crate::state::pins::SavedPin;

/// Returns whether any pin has stopped waiting. The rest wait for the disk, or for a takeover.
pub(super) async fn restore(state: &Arc<State>) -> bool {
    let names: Vec<_> = state.pins.waiting.lock().keys().copied().collect();
    let mut has_changed = false;
    for name in names {
        // Pins may take half of the pool, so all of the pool must be there first.
        drop(state.resizing.lock().await);
        let Some(pin) = state.pins.waiting.lock().get(&name).cloned() else { continue };
        if can_read(state) && !pin.time_left().is_zero() {
            read_back(state, &pin).await;
        }
        if !can_read(state) {
            break;
        }
        // A call may have ended the pin while its blocks were read.
        if state.pins.waiting.lock().remove(&name).is_some() {
            pin_again(state, &pin);
            has_changed = true;
        }
    }
    has_changed
}

fn can_read(state: &State) -> bool {
    let tiers = &state.tiers;
    !tiers.is_paused() && tiers.opening().is_none() && tiers.local().all(|tier| tier.can_read())
}

async fn read_back(state: &Arc<State>, pin: &SavedPin) {
    let known = state.namespaces();
    for (digest, keys) in &pin.parts {
        if let Some(namespace) = known.iter().find(|namespace| namespace.digest == *digest) {
            prefetch(state, namespace, keys).await;
        }
    }
}

fn pin_again(state: &State, pin: &SavedPin) {
    let (id, left, now) = (hex::encode(&pin.name[..6]), pin.time_left(), state.uptime());
    if left.is_zero() {
        return;
    }
    let keys: Vec<Key> = pin.parts.iter().flat_map(|(_, keys)| keys).copied().collect();
    let wanted = keys.len();
    match state.cache.lock().pin_as(&pin.name, &keys, now + left, now) {
        Ok(0) => tracing::warn!("the pin {id} is lost: no tier has its blocks"),
        Ok(blocks) if blocks < wanted => {
            tracing::warn!("the pin {id} is back with only {blocks} of its {wanted} blocks");
        }
        Ok(blocks) => tracing::info!("the pin {id} is back, with its {blocks} blocks"),
        Err(error) => tracing::warn!("the pin {id} is lost: {error}"),
    }
}
