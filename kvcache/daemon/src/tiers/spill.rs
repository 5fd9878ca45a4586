//! Writes the blocks that clients have stored to each lower tier, in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{Cache, Hold, Namespace};
use kvcache_storage::Block;

use super::orphans::Orphans;
use super::{Busy, Lower};
use crate::journal;
use crate::state::State;

/// Small, since a load that starts cannot stop the batch in progress.
const BATCH_BYTES: u64 = 1 << 20;
const BATCH_BLOCKS_MAX: usize = 512;
/// Loads go first, for at most this long at a stretch, and three quarters of the time in all.
const YIELD_MAX: Duration = Duration::from_millis(500);
const YIELD_PER_WRITING: u32 = 3;
/// The holder of an older lease may be frozen.
const LOAD_TIME_MAX: Duration = Duration::from_secs(1);
/// Time for the load that follows a hit to begin.
const AFTER_A_HIT: Duration = Duration::from_millis(5);
const ATTEMPTS: u32 = 3;

/// Call after each store.
pub(crate) fn queue_completed(state: &State, cache: &mut Cache) {
    if !state.tiers.is_empty() {
        let keys = cache.take_completed();
        state.tiers.each().for_each(|tier| tier.enqueue(cache, &keys));
        state.tiers.note_use(keys.last(), std::iter::empty());
        state.tiers.progress.notify_waiters();
    }
}

pub(super) async fn write_queued(state: &Arc<State>, tier: &Lower) {
    let (mut failures, mut may_yield, mut since) = (0, YIELD_MAX, Instant::now());
    let mut orphans = Orphans::default();
    loop {
        may_yield = YIELD_MAX.min(may_yield + since.elapsed() * YIELD_PER_WRITING);
        let started = Instant::now();
        while tier.is_writing() && is_loading(state) && started.elapsed() < may_yield {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        (may_yield, since) = (may_yield.saturating_sub(started.elapsed()), Instant::now());
        let is_empty = tier.queue.lock().len() == 0;
        if is_empty {
            orphans.forget();
        }
        if state.tiers.is_paused() || is_empty || !tier.can_write() {
            tier.queued.notified().await;
            continue;
        }
        let _busy = Busy::new(state);
        for Batch { namespace, blocks, holds } in take_batches(state, tier) {
            let keys: Vec<_> = blocks.iter().map(|block| block.key).collect();
            let done = tier.write(&namespace, blocks).await;
            let with = |wanted| keys.iter().zip(&done).filter(move |(_, done)| **done == wanted);
            if tier.remote().is_some() {
                journal::note_remote(state, with(true).map(|(key, _)| (*key, true)));
            }
            let failed: Vec<_> = with(false).map(|(key, _)| *key).collect();
            failures = if failed.is_empty() { 0 } else { failures + 1 };
            let mut cache = state.cache.lock();
            holds.into_iter().for_each(|hold| cache.release(hold));
            keys.iter().for_each(|key| tier.queue.lock().finish(key));
            if let Some(disk) = tier.disk().filter(|_| failed.is_empty()) {
                let (again, given_up) = disk.with_contents(&[&namespace], |has| {
                    let refused: Vec<_> = keys.iter().copied().filter(|key| !has(0, key)).collect();
                    orphans.with_ancestors(&cache, &refused, |key| has(0, key))
                });
                tier.queue.lock().put_first(&mut cache, &again);
                tier.totals.lock().dropped_blocks += given_up;
            }
            match failures {
                0 => {}
                1..ATTEMPTS => tier.queue.lock().put_back(&mut cache, &failed),
                _ => tier.totals.lock().dropped_blocks += failed.len() as u64,
            }
            state.tiers.progress.notify_waiters();
        }
        tokio::task::yield_now().await;
    }
}

fn is_loading(state: &State) -> bool {
    let is_live =
        |(step, since): &(&str, Instant)| *step == "load" && since.elapsed() < LOAD_TIME_MAX;
    state.tiers.last_hit.lock().is_some_and(|hit| hit.elapsed() < AFTER_A_HIT)
        || state.tiers.each().any(|tier| tier.is_reading() && tier.can_read())
        || state.clients.iter().any(|client| client.leases.values().any(is_live))
}

struct Batch {
    namespace: Namespace,
    blocks: Vec<Block>,
    holds: Vec<Hold>,
}

/// One for each namespace.
fn take_batches(state: &State, tier: &Lower) -> Vec<Batch> {
    let (mut cache, pool) = (state.cache.lock(), state.pool.borrow());
    let (mut batches, mut bytes, mut dropped) = (Vec::<Batch>::new(), 0, 0);
    for count in 0..BATCH_BLOCKS_MAX {
        if bytes >= BATCH_BYTES && count >= tier.write_depth() {
            break;
        }
        let Some((key, hold)) = tier.queue.lock().pop(&mut cache) else { break };
        let Some(hold) = hold else {
            tier.queue.lock().finish(&key);
            dropped += 1;
            continue;
        };
        let Some(held) = cache.held(&hold) else {
            tier.queue.lock().finish(&key);
            cache.release(hold);
            continue;
        };
        let own = batches.iter().position(|batch| batch.namespace.digest == held.namespace.digest);
        let own = own.unwrap_or_else(|| {
            batches.push(Batch {
                namespace: held.namespace.clone(),
                blocks: vec![],
                holds: vec![],
            });
            batches.len() - 1
        });
        bytes += held.namespace.block_bytes();
        batches[own].blocks.push(Block {
            key,
            parent: held.parent,
            spans: pool.spans(&held.extents),
        });
        batches[own].holds.push(hold);
    }
    tier.totals.lock().dropped_blocks += dropped;
    batches
}
