//! Brings a prefix from the lower tiers into the pool, whatever score eviction gives it.

use std::sync::Arc;
use std::time::Duration;

use kvcache_core::{Key, Namespace, TierSet};

use super::read;
use crate::state::State;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns when the pool has all that it can take of these blocks.
pub(crate) async fn prefetch(state: &Arc<State>, namespace: &Namespace, keys: &[Key]) {
    let keys = available(state, namespace, keys).await;
    let mut in_pool_before = None;
    while !state.tiers.is_paused() {
        // A new fill stops at a block that is being read already, so wait for those reads to end.
        let is_arriving = {
            let cache = state.cache.lock();
            keys.iter().any(|key| cache.is_filling(key))
        };
        if is_arriving {
            if state.tiers.readable() == TierSet::NONE {
                return;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            continue;
        }
        let (fills, has_more_to_evict) = {
            let (mut cache, now) = (state.cache.lock(), state.uptime());
            let in_pool = Some(keys.iter().filter(|key| cache.has(key)).count());
            if in_pool <= std::mem::replace(&mut in_pool_before, in_pool) {
                return;
            }
            cache.with_eviction_limit(keys.len(), |cache| match namespace.model.kind.is_sparse() {
                true => cache.begin_sparse_fill(namespace, &keys, now),
                false => cache.begin_chain_fill(namespace, &keys, true, now),
            })
        };
        if fills.is_empty() && has_more_to_evict {
            in_pool_before = None;
            tokio::task::yield_now().await;
            continue;
        }
        let Some(reading) = read::start(state, namespace, fills) else { return };
        let _ = reading.await;
    }
}

/// The keys that some tier has. Of a chain, only the leading ones count.
async fn available(state: &State, namespace: &Namespace, keys: &[Key]) -> Vec<Key> {
    let readable = state.tiers.readable();
    let is_on_host = |key: &Key| state.cache.lock().is_on_host(namespace, key, readable);
    if namespace.model.kind.is_sparse() {
        let shared = state.tiers.shared_contain(namespace, keys).await;
        let found =
            keys.iter().zip(shared).filter(|(key, is_shared)| *is_shared || is_on_host(key));
        return found.map(|(key, _)| *key).collect();
    }
    state.tiers.note_chain(namespace, keys, 0);
    let mut count = keys.iter().take_while(|key| is_on_host(key)).count();
    for tier in Vec::from_iter(state.tiers.shared().filter(|tier| tier.can_read())) {
        count += tier.backend.count_prefix(namespace, &keys[count..]).await;
    }
    keys[..count].to_vec()
}
