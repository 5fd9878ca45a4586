//! Reads blocks from the lower tiers into slots that the cache has set aside.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use kvcache_core::{Change, Fill, Namespace, TierId, TierSet};
use kvcache_tier::{Block, Packing, PendingRead, ReadResult};
use tokio::task::JoinHandle;

use crate::state::State;
use crate::state::journal::Medium;
use crate::state::lower_tier::LowerTier;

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
    let depth = |tier: &LowerTier| 2 * tier.backend.read_depth(namespace);
    let (mut running, mut running_ids) = (FuturesOrdered::new(), VecDeque::new());
    let (mut group, mut group_started) = (Vec::<Ended>::new(), Instant::now());
    let (mut may_continue, mut local_tiers_used) = (true, TierSet::NONE);
    let mut hung = pin!(tiers.hung.notified());
    loop {
        may_continue &= !tiers.is_paused();
        while may_continue
            && let Some(next) = waiting.as_slice().first()
            && let source = sources(state, next).next()
            && running.len() < source.map_or(1, depth)
        {
            let packing = source.and_then(|tier| tier.backend.packing());
            let started = packing.map(|own| start_run(state, own, namespace, waiting.as_slice()));
            let mut started = started.unwrap_or_default().into_iter();
            for fill in waiting.by_ref().take(started.len().max(1)) {
                let listed = sources(state, &fill).filter(|tier| !tier.is_shared());
                local_tiers_used = listed.map(|tier| tier.id).fold(local_tiers_used, TierSet::with);
                running_ids.push_back(fill.id());
                running.push_back(read_one(state, namespace, fill, source.zip(started.next())));
            }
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

/// The tiers that may have the block, fastest first.
fn sources<'a>(state: &'a State, fill: &Fill) -> impl Iterator<Item = &'a LowerTier> + use<'a> {
    let listed = fill.tiers;
    state
        .tiers
        .iter()
        .filter(move |tier| (tier.is_shared() || listed.contains(tier.id)) && tier.can_read())
}

fn block_of(state: &State, fill: &Fill) -> Block {
    Block { key: fill.key, parent: None, spans: state.pool.borrow().spans(&fill.extents) }
}

/// Starts to read the leading blocks that may share a pack, and that no faster tier has.
fn start_run(
    state: &State,
    packing: &dyn Packing,
    namespace: &Namespace,
    fills: &[Fill],
) -> Vec<PendingRead> {
    let Some(first) = fills.first() else { return Vec::new() };
    let belongs =
        |fill: &&Fill| fill.tiers == first.tiers && !packing.is_boundary(namespace, &fill.key);
    let run = std::iter::once(first).chain(fills[1..].iter().take_while(belongs));
    packing.start_reads(namespace, run.map(|fill| block_of(state, fill)).collect())
}

/// Awaits the read that has been `started` for the block, or else tries each tier in turn.
async fn read_one(
    state: &State,
    namespace: &Namespace,
    fill: Fill,
    started: Option<(&LowerTier, PendingRead)>,
) -> Ended {
    let (key, (first, mut pending)) = (fill.key, started.unzip());
    let tiers: Vec<_> = match first {
        Some(tier) => vec![tier],
        None => sources(state, &fill).collect(),
    };
    for tier in tiers {
        let started = Instant::now();
        let result = match pending.take() {
            Some(read) => tier.await_read(namespace, key, read).await,
            None => tier.read(namespace, block_of(state, &fill)).await,
        };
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
