//! Keeps the blocks that this host uses in the lower tiers, which evict by their own rules.
//!
//! The blocks of each hit are touched in every tier, and those that a tier has lost are written
//! again. A local tier is touched at once. For a shared tier that costs queries, so prefixes wait
//! in a queue that is worked off at a limited rate.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{Key, Namespace};
use kvcache_tier::Eviction;

use super::prefetch::prefetch;
use crate::state::State;
use crate::state::lower_tier::LowerTier;
use crate::state::refresh_queue::Refresh;

/// This limits the memory of a hit that waits in the queue.
const SPARSE_BLOCKS_QUEUED_MAX: usize = 256;
const ROUND_INTERVAL: Duration = Duration::from_millis(100);
/// A block is touched only once in a round, however many prefixes have it.
const ROUND_TIME_MAX: Duration = Duration::from_secs(1);
/// These two limit the load on a shared tier. A touch cannot help in a tier that evicts by age, so
/// there it only searches for lost blocks, and is limited by the second constant.
const TOUCHES_PER_SECOND: u32 = 10_000;
const TIME_PER_SEARCH: Duration = Duration::from_secs(1);

/// The blocks that a hit needs from one part of a model's cache.
pub(super) struct HitPart<'a> {
    pub namespace: &'a Namespace,
    pub keys: &'a [Key],
    pub is_sparse: bool,
}

/// Tells every tier of a hit. With `publish`, shared tiers get what they lack without a delay.
pub(super) fn after_hit(state: &Arc<State>, parts: &[HitPart], publish: bool) {
    let Some(&last) = parts.first().and_then(|part| part.keys.last()) else { return };
    for tier in state.tiers.shared() {
        let sparse = parts.iter().filter(|part| part.is_sparse).map(|part| {
            let skipped = part.keys.len().saturating_sub(SPARSE_BLOCKS_QUEUED_MAX);
            (part.namespace.clone(), part.keys[skipped..].to_vec())
        });
        tier.refresh_queue.lock().note_use(last, sparse.collect());
    }
    if !publish && state.tiers.local().next().is_none() {
        return;
    }
    for &HitPart { namespace, keys, is_sparse } in parts {
        let (state, namespace, keys) = (Arc::clone(state), namespace.clone(), keys.to_vec());
        tokio::spawn(async move {
            for tier in state.tiers.iter().rev() {
                if !tier.is_shared() && tier.can_write() {
                    let mut lost = tier.backend.touch(&namespace, &keys).await;
                    let mut cache = state.cache.lock();
                    lost.retain(|key| cache.has(key));
                    tier.enqueue(&mut cache, &lost);
                } else if tier.is_shared() && publish && tier.can_read() {
                    let sent = if is_sparse {
                        0
                    } else {
                        tier.backend.count_prefix(&namespace, &keys).await
                    };
                    if sent < keys.len() {
                        // Writes copy from the pool, and some blocks may be only in a local tier.
                        prefetch(&state, &namespace, &keys).await;
                        tier.enqueue(&mut state.cache.lock(), &keys[sent..]);
                    }
                }
            }
        });
    }
}

/// Works off a shared tier's queue, and never returns for such a tier.
pub(super) async fn run(state: &State, tier: &LowerTier) {
    while tier.is_shared() {
        tokio::time::sleep(ROUND_INTERVAL).await;
        let due = if tier.can_read() { tier.refresh_queue.lock().due() } else { continue };
        let (started, mut touched) = (Instant::now(), HashSet::new());
        for last in due.into_iter().take_while(|_| started.elapsed() < ROUND_TIME_MAX) {
            // A prefix waits until its last block has been written.
            if tier.can_write() && tier.write_queue.lock().contains(&last) {
                continue;
            }
            let Some(refresh) = tier.refresh_queue.lock().take_if_due(&last) else { continue };
            let pause = touch_prefix(state, tier, &last, refresh, &mut touched).await;
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
    }
}

/// Returns how long to pause, to keep within the limit on the tier's load.
async fn touch_prefix(
    state: &State,
    tier: &LowerTier,
    last: &Key,
    refresh: Refresh,
    touched: &mut HashSet<Key>,
) -> Duration {
    let chain = {
        let cache = state.cache.lock();
        let prefix = cache.prefix_back_to(last, |key| touched.contains(key));
        prefix.map(|(namespace, keys)| (namespace.clone(), keys))
    };
    let middle = chain.as_ref().and_then(|(_, keys)| keys[..keys.len() / 2].last().copied());
    let mut count = 0;
    for (namespace, mut keys) in chain.into_iter().chain(refresh.sparse) {
        keys.retain(|key| touched.insert(*key));
        count += keys.len() as u64;
        let lost = tier.backend.touch(&namespace, &keys).await;
        if refresh.rewrites_lost_blocks && tier.can_write() {
            tier.enqueue(&mut state.cache.lock(), &lost);
        }
    }
    match tier.profile.eviction {
        Eviction::ByAge => TIME_PER_SEARCH * u32::from(count > 0),
        Eviction::ByLastUse => {
            // The first half is touched again later, then its first half, and so on. The tier thus
            // evicts the end of a prompt before its start, without which the end is useless.
            middle.inspect(|&middle| tier.refresh_queue.lock().retouch_later(middle));
            Duration::from_secs(count) / TOUCHES_PER_SECOND
        }
    }
}
