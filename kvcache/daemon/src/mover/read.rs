//! Reads blocks from the lower tiers into slots that the cache has set aside.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use kvcache_core::{Change, Fill, Namespace, TierId, TierSet};
use kvcache_tier::{Block, ReadResult};
use tokio::task::JoinHandle;

use crate::state::State;
use crate::state::journal::Medium;

/// Blocks are committed in groups, so that the load that follows them needs few calls.
const GROUP_BYTES: u64 = 8 << 20;
const GROUP_TIME: Duration = Duration::from_millis(20);

/// A fill, and the tier that it was read from, or `None` if it failed or was never tried.
type Ended = (Fill, Option<TierId>);

/// Reads the blocks in order, in a task that stops at the first one that no tier has.
pub(super) fn start(
    state: &Arc<State>,
    namespace: &Namespace,
    fills: Vec<Fill>,
) -> Option<JoinHandle<()>> {
    let guard = (!fills.is_empty()).then(|| state.tiers.begin_transfer())?;
    let (state, namespace) = (Arc::clone(state), namespace.clone());
    Some(tokio::spawn(async move {
        read_all(&state, &namespace, fills).await;
        drop(guard);
    }))
}

async fn read_all(state: &State, namespace: &Namespace, fills: Vec<Fill>) {
    let (tiers, mut waiting) = (&state.tiers, fills.into_iter());
    // Twice a tier's own depth is requested, so that it never idles.
    let depth = 2 * tiers.iter().map(|tier| tier.backend.read_depth(namespace)).max().unwrap_or(1);
    let (mut running, mut running_ids) = (FuturesOrdered::new(), VecDeque::new());
    let (mut group, mut group_started) = (Vec::<Ended>::new(), Instant::now());
    let (mut may_continue, mut local_tiers_used) = (true, TierSet::NONE);
    let mut hung = pin!(tiers.hung.notified());
    loop {
        may_continue &= !tiers.is_paused();
        while may_continue
            && running.len() < depth
            && let Some(fill) = waiting.next()
        {
            let listed =
                tiers.iter().filter(|tier| fill.tiers.contains(tier.id) && tier.can_read());
            local_tiers_used = listed.map(|tier| tier.id).fold(local_tiers_used, TierSet::with);
            running_ids.push_back(fill.id());
            running.push_back(read_one(state, namespace, fill));
        }
        let next = tokio::select! {
            biased;
            next = running.next() => next,
            () = &mut hung, if local_tiers_used != TierSet::NONE => {
                hung.set(tiers.hung.notified());
                if tiers.iter().any(|tier| local_tiers_used.contains(tier.id) && tier.is_hung()) {
                    // Loads must stop waiting for these blocks, which another tier may have.
                    (may_continue, local_tiers_used) = (false, TierSet::NONE);
                    let ids = running_ids.iter().copied().chain(waiting.as_slice().iter().map(Fill::id));
                    ids.for_each(|id| state.cache.lock().abandon_fill(id));
                    commit(state, group.drain(..).chain(waiting.by_ref().map(|fill| (fill, None))));
                }
                continue;
            }
        };
        let Some((fill, source)) = next else { break };
        running_ids.pop_front();
        may_continue &= source.is_some();
        group.push((fill, source));
        let bytes = group.len() as u64 * namespace.block_bytes();
        if bytes >= GROUP_BYTES || group_started.elapsed() >= GROUP_TIME {
            commit(state, group.drain(..));
            group_started = Instant::now();
        }
    }
    commit(state, group.into_iter().chain(waiting.map(|fill| (fill, None))));
}

/// Tries each tier that may have the block, fastest first.
async fn read_one(state: &State, namespace: &Namespace, fill: Fill) -> Ended {
    let key = fill.key;
    for tier in state.tiers.iter() {
        if !(tier.is_shared() || fill.tiers.contains(tier.id)) || !tier.can_read() {
            continue;
        }
        let block = Block { key, parent: None, spans: state.pool.borrow().spans(&fill.extents) };
        let started = Instant::now();
        let result = tier.read(namespace, block).await;
        let is_present = result == ReadResult::Read;
        if tier.is_shared() && result != ReadResult::Failed {
            state.journal.record(Medium::Shared, [Change { key, is_present }]);
        }
        if is_present {
            state.stats.lock().time(&tier.read_latency_name, started.elapsed());
            return (fill, Some(tier.id));
        }
        // The tier may have dropped the block, and the next lookup must not count on it.
        state.update_listing(tier).await;
    }
    (fill, None)
}

/// Commits the blocks that were read, and wakes the loads that wait for them. Each block is also
/// queued for writing to the tiers that are faster than its source.
fn commit(state: &State, ended: impl Iterator<Item = Ended>) {
    let (mut cache, now) = (state.cache.lock(), state.uptime());
    let mut from_slower_tiers = Vec::new();
    for (fill, source) in ended {
        let key = fill.key;
        if cache.end_fill(fill, source.is_some(), now) && source > Some(0) && cache.has(&key) {
            from_slower_tiers.push((key, source));
        }
    }
    for tier in state.tiers.iter() {
        let lacking = from_slower_tiers.iter().filter(|(_, source)| *source > Some(tier.id));
        tier.enqueue(&mut cache, &Vec::from_iter(lacking.map(|(key, _)| *key)));
    }
    state.tiers.progress.notify_waiters();
}
