//! Moves blocks between the pool and the tiers below it.
//!
//! A hit in a lower tier goes through three files. `lookup` finds it and starts to read it. `read`
//! fills slots from the tier. `grants` leases those slots to each rank as they become ready, and
//! starts the reads of blocks that the lookup had no room for, into the staging area. A stored
//! block goes the other way through `write`, and `refresh` keeps it in the tiers.

pub mod grants;
pub mod lookup;
mod orphans;
pub mod prefetch;
mod read;
mod refresh;
mod runs;
pub mod write;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use kvcache_core::ByteSize;
use tokio::time::MissedTickBehavior;

use crate::state::State;
use crate::state::lower_tier::LowerTier;

const TICK: Duration = Duration::from_millis(100);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Does the background work, and never returns.
pub(crate) async fn run(state: &Arc<State>) {
    let tiers = join_all(state.tiers.iter().map(|tier| run_tier(state, tier)));
    tokio::join!(tiers, tick(state), reclaim(state));
}

/// Removes the blocks that a clear or a quota had to leave, because they were in use.
async fn reclaim(state: &State) {
    loop {
        tokio::time::sleep(TICK).await;
        state.reclaim().await;
    }
}

async fn run_tier(state: &Arc<State>, tier: &LowerTier) {
    tier.open(&state.cache).await;
    let report = tier.report();
    let size = format!(", {} blocks in {}", report.blocks, ByteSize(report.capacity_bytes));
    let size = if tier.is_shared() { "" } else { &size };
    tracing::info!("{} tier: {}{size}", tier.name(), report.location);
    tokio::join!(write::run(state, tier), refresh::run(state, tier));
}

async fn tick(state: &State) {
    let mut ticks = tokio::time::interval(TICK);
    // Missed ticks are not made up, or a daemon that was frozen would think its tiers hung.
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let local_health = || Vec::from_iter(state.tiers.local().map(LowerTier::can_read));
    let mut last_health = local_health();
    loop {
        ticks.tick().await;
        // When a tier fails or recovers, all its blocks go or come back, so routers must start
        // over.
        if std::mem::replace(&mut last_health, local_health()) != last_health {
            state.journal.reset();
        }
        join_all(state.tiers.iter().map(|tier| tier.tick(&state.cache))).await;
        if state.tiers.iter().any(LowerTier::is_hung) {
            state.tiers.hung.notify_waiters();
        }
        state.cache.lock().expire(state.uptime());
        state.collect_changes().await;
    }
}

/// Gives the lower tiers a moment to finish their writes, before the daemon stops.
pub(crate) async fn flush(state: &State) {
    let written = async {
        while state.tiers.iter().any(LowerTier::is_writing) {
            state.tiers.hurry_writes();
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = tokio::time::timeout(FLUSH_TIMEOUT, written).await;
    for tier in state.tiers.iter() {
        if let blocks @ 1.. = tier.write_queue.lock().len() {
            tracing::warn!("stopping with {blocks} blocks not written to the {} tier", tier.name());
        }
    }
}
