//! Writes the blocks that clients have stored to each lower tier, in the background.

use std::time::{Duration, Instant};

use kvcache_core::{BlockRef, Cache, Change, Key, Namespace, TierSet};
use kvcache_tier::{Block, WriteResult};
use kvcache_transfer::Direction;
use tokio::time::timeout_at;

use super::orphans::Orphans;
use super::runs::{Runs, Taken};
use crate::state::State;
use crate::state::client::LeaseInfo;
use crate::state::journal::Medium;
use crate::state::lower_tier::LowerTier;

const BATCH_BLOCKS_MAX: usize = 1024;
/// Writes yield to loads for at most this long at a time.
const YIELD_MAX: Duration = Duration::from_millis(500);
/// Under steady loads, writes yield three times as long as they run.
const YIELD_RATIO: u32 = 3;
/// Writes do not yield to a load whose lease is older than this, since its client may be frozen.
const LOAD_TIME_MAX: Duration = Duration::from_secs(1);
/// Writes yield for this long after a hit, so that the load which follows it can begin.
const AFTER_A_HIT: Duration = Duration::from_millis(5);
const ATTEMPTS: u32 = 3;

/// Queues the blocks that have just been completed for every tier. Call it after ending leases.
pub(crate) fn queue_completed(state: &State, cache: &mut Cache) {
    if state.tiers.is_empty() {
        return;
    }
    let keys = cache.take_completed();
    for tier in state.tiers.iter() {
        tier.enqueue(cache, &keys);
        if let Some(&last) = keys.last().filter(|_| tier.is_shared()) {
            tier.refresh_queue.lock().note_use(last, Vec::new());
        }
    }
    state.tiers.progress.notify_waiters();
}

/// Empties the tier's write queue whenever it has blocks, and never returns.
pub(super) async fn run(state: &State, tier: &LowerTier) {
    let mut writer = Writer { state, tier, failed_batches: 0, orphans: Orphans::default() };
    let mut runs = tier.backend.packing().map(|packing| Runs::new(state, tier, packing));
    let (mut yield_budget, mut last_yield) = (YIELD_MAX, Instant::now());
    loop {
        yield_budget = YIELD_MAX.min(yield_budget + last_yield.elapsed() * YIELD_RATIO);
        let started = Instant::now();
        while tier.is_writing() && should_yield(state, tier) && started.elapsed() < yield_budget {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        (yield_budget, last_yield) =
            (yield_budget.saturating_sub(started.elapsed()), Instant::now());
        let is_empty = tier.write_queue.lock().len() == 0;
        if is_empty {
            writer.orphans.forget_if_due();
        }
        let taken = match (&mut runs, !state.tiers.is_paused() && tier.can_write()) {
            (Some(runs), true) => runs.take_ready(),
            (None, true) => take_next(state, tier),
            (runs, false) => {
                runs.iter_mut().for_each(Runs::put_back);
                Vec::new()
            }
        };
        if taken.is_empty() {
            match runs.as_ref().and_then(Runs::next_due) {
                Some(due) => drop(timeout_at(due.into(), tier.wake_writer.notified()).await),
                None => tier.wake_writer.notified().await,
            }
            continue;
        }
        let _guard = state.tiers.begin_transfer();
        for batch in into_batches(state, tier, taken) {
            writer.write(batch).await;
        }
        tokio::task::yield_now().await;
    }
}

/// Writes yield to reads from any tier. Sending to a shared tier also takes cores that a load from
/// DRAM could use, while a disk takes its bytes by DMA.
fn should_yield(state: &State, tier: &LowerTier) -> bool {
    state.tiers.iter().any(|tier| tier.is_reading() && tier.can_read())
        || (tier.is_shared() && is_loading(state))
}

fn is_loading(state: &State) -> bool {
    let is_recent_load = |lease: &LeaseInfo| {
        lease.direction == Direction::Load && lease.granted.elapsed() < LOAD_TIME_MAX
    };
    state.tiers.last_hit.lock().is_some_and(|hit| hit.elapsed() < AFTER_A_HIT)
        || state.clients.iter().any(|client| client.leases.values().any(is_recent_load))
}

/// Blocks of one namespace, and the references that keep them in memory while they are written.
struct Batch {
    namespace: Namespace,
    blocks: Vec<Block>,
    references: Vec<BlockRef>,
}

struct Writer<'a> {
    state: &'a State,
    tier: &'a LowerTier,
    /// The number of batches in a row in which a write has failed.
    failed_batches: u32,
    orphans: Orphans,
}

impl Writer<'_> {
    async fn write(&mut self, Batch { namespace, blocks, references }: Batch) {
        let (state, tier) = (self.state, self.tier);
        let keys: Vec<_> = blocks.iter().map(|block| block.key).collect();
        let results = tier.write(&namespace, blocks).await;
        let keys_with = |wanted| -> Vec<Key> {
            keys.iter()
                .zip(&results)
                .filter(|(_, result)| **result == wanted)
                .map(|(key, _)| *key)
                .collect()
        };
        state.update_listing(tier).await;
        if tier.is_shared() {
            let written = [WriteResult::Written, WriteResult::AlreadyThere].map(keys_with);
            let written = written.into_iter().flatten();
            state
                .journal
                .record(Medium::Shared, written.map(|key| Change { key, is_present: true }));
        }

        let (mut cache, mut queue) = (state.cache.lock(), tier.write_queue.lock());
        references.into_iter().for_each(|block| cache.release(block));
        keys.iter().for_each(|key| queue.finish(key));
        let is_listed =
            |key: &Key| cache.tiers_with(&namespace, key, TierSet::ALL).contains(tier.id);
        let retry = self.orphans.plan_retry(&cache, &keys_with(WriteResult::Declined), is_listed);
        queue.push_front(&mut cache, &retry.keys);
        let (failed, mut dropped) = (keys_with(WriteResult::Failed), retry.given_up);
        self.failed_batches = if failed.is_empty() { 0 } else { self.failed_batches + 1 };
        match self.failed_batches {
            0 => {}
            1..ATTEMPTS => queue.retry(&mut cache, &failed),
            _ => dropped += failed.len() as u64,
        }
        tier.totals.lock().dropped_blocks += dropped;
        state.tiers.progress.notify_waiters();
    }
}

/// Takes as many blocks from the queue as the tier writes at once.
fn take_next(state: &State, tier: &LowerTier) -> Vec<Taken> {
    let (mut cache, mut taken, mut bytes) = (state.cache.lock(), Vec::new(), 0);
    while taken.len() < BATCH_BLOCKS_MAX
        && (bytes < tier.profile.write_batch_bytes || taken.len() < tier.profile.write_depth)
        && let Some((key, reference)) = tier.take_queued(&mut cache)
    {
        bytes += cache.footprint(&reference);
        taken.push((key, reference));
    }
    taken
}

/// Groups the blocks by namespace, and leaves out those that have been cleared.
fn into_batches(state: &State, tier: &LowerTier, taken: Vec<Taken>) -> Vec<Batch> {
    let (mut cache, pool, mut queue) =
        (state.cache.lock(), state.pool.borrow(), tier.write_queue.lock());
    let mut batches = Vec::<Batch>::new();
    for (key, reference) in taken {
        let Some(view) = cache.view(&reference) else {
            queue.finish(&key);
            cache.release(reference);
            continue;
        };
        let found =
            batches.iter().position(|batch| batch.namespace.digest == view.namespace.digest);
        let index = found.unwrap_or_else(|| {
            batches.push(Batch {
                namespace: view.namespace.clone(),
                blocks: vec![],
                references: vec![],
            });
            batches.len() - 1
        });
        batches[index].blocks.push(Block {
            key,
            parent: view.parent,
            spans: pool.spans(&view.extents),
        });
        batches[index].references.push(reference);
    }
    batches
}
