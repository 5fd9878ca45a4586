//! Describes the pins for an operator.

use std::time::Duration;

use kvcache_core::{CacheKind, Key, Namespace};
use kvcache_proto::v1;

use super::save;
use crate::state::State;

pub(crate) async fn list(state: &State) -> v1::ListPinsResponse {
    let (known, mut pins) = (state.namespaces(), Vec::new());
    for pin in state.pins.waiting.lock().values() {
        let parts = pin.parts.iter().filter_map(|(digest, keys)| {
            Some((known.iter().find(|own| own.digest == *digest)?, keys.len()))
        });
        let described = describe(&pin.name, &Vec::from_iter(parts), pin.time_left());
        pins.push(v1::PinnedPrompt { is_restoring: true, ..described });
    }
    save::for_each_held(state, |pin| {
        let parts = Vec::from_iter(pin.parts.iter().map(|(own, keys)| (own, keys.len())));
        pins.push(describe(&pin.name, &parts, pin.expires.saturating_sub(state.uptime())));
    })
    .await;
    pins.retain(|pin| pin.seconds_left > 0.0);
    pins.sort_by(|a, b| a.seconds_left.total_cmp(&b.seconds_left));
    let not_saved = match save::path(state) {
        None => "the daemon has no disk tier".into(),
        Some(_) => state.pins.fault.lock().clone().unwrap_or_default(),
    };
    v1::ListPinsResponse { pins, not_saved }
}

/// `parts` has the number of blocks in each namespace.
fn describe(name: &Key, parts: &[(&Namespace, usize)], left: Duration) -> v1::PinnedPrompt {
    let main = parts.iter().find(|(own, _)| own.model.kind == CacheKind::Main).or(parts.first());
    let chains = parts.iter().filter(|(own, _)| !own.model.kind.is_sparse());
    v1::PinnedPrompt {
        key: hex::encode(name),
        model: main.map(|(own, _)| own.model.name.clone()).unwrap_or_default(),
        namespace: main.map(|(own, _)| hex::encode(own.digest)).unwrap_or_default(),
        tokens: chains.map(|&(own, blocks)| u64::from(own.block_tokens) * blocks as u64).max(),
        bytes: parts.iter().map(|&(own, blocks)| own.block_footprint() * blocks as u64).sum(),
        seconds_left: left.as_secs_f64(),
        is_restoring: false,
    }
}
