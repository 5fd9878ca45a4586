//! Answers the `Changes` call, from which connectors tell routers where blocks are.

use std::time::Duration;

use kvcache_core::{Change, Key, Namespace, TierSet};
use kvcache_proto::v1;

use crate::state::State;
use crate::state::journal::{Entry, Medium};

const SHARED_TIER_TIMEOUT: Duration = Duration::from_secs(1);
/// The answers that have come by the timeout are kept, so each query should be small.
const KEYS_PER_QUERY: usize = 256;

/// Returns the changes since `cursor`, and where the keys in `locate` are now.
pub(crate) async fn report(
    state: &State,
    cursor: Option<u64>,
    locate: Option<(&Namespace, &[Key])>,
) -> v1::ChangesResponse {
    let (now, mut entries) = (state.journal.start(), Vec::new());
    // The located keys come first, since the journal may record later changes to them meanwhile.
    if let Some((namespace, keys)) = locate {
        let query = query_shared_tiers(state, namespace, keys, &mut entries);
        let _ = tokio::time::timeout(SHARED_TIER_TIMEOUT, query).await;
    }
    let is_writing = state.tiers.iter().any(|tier| tier.is_writing());
    state.collect_changes().await;
    let recorded = state.journal.since(cursor.unwrap_or(now));
    let lost = recorded.is_none();
    entries.extend(recorded.unwrap_or_default());
    if let Some((namespace, keys)) = locate {
        let (cache, readable) = (state.cache.lock(), state.tiers.readable());
        for &key in keys {
            let is_local = cache.tiers_with(namespace, &key, readable) != TierSet::NONE;
            entries.push(Entry::new(Medium::Dram, Change { key, is_present: cache.has(&key) }));
            entries.push(Entry::new(Medium::Local, Change { key, is_present: is_local }));
        }
    }
    let keys = Vec::from_iter(entries.iter().map(|entry| entry.key)).into_flattened().into();
    let states = entries.iter().map(|entry| entry.state).collect();
    v1::ChangesResponse { cursor: state.journal.start(), lost, keys, states, is_writing }
}

async fn query_shared_tiers(
    state: &State,
    namespace: &Namespace,
    keys: &[Key],
    entries: &mut Vec<Entry>,
) {
    for keys in keys.chunks(KEYS_PER_QUERY) {
        let found = state.tiers.shared_contain(namespace, keys).await;
        let changes = keys.iter().zip(found).map(|(&key, is_present)| Change { key, is_present });
        entries.extend(changes.map(|change| Entry::new(Medium::Shared, change)));
    }
}
