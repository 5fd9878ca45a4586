//! Movement between DRAM and the tiers below it. docs/guides/tiers.md describes it.

mod fetch;
mod grants;
mod lower;
mod meter;
mod orphans;
mod queue;
mod search;
mod spill;
mod upkeep;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{Key, Namespace};
use kvcache_storage::disk::Disk;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::MissedTickBehavior;

pub(crate) use self::fetch::bring_into_pool;
pub(crate) use self::grants::{Asked, begin_load, begin_store};
pub(crate) use self::lower::Lower;
pub(crate) use self::search::{Search, deepen};
pub(crate) use self::spill::queue_completed;
use self::upkeep::{Upkeep, Window};
use crate::journal;
use crate::state::State;

const TICK: Duration = Duration::from_millis(100);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) struct Tiers {
    pub disk: Option<Lower>,
    pub remote: Option<Lower>,
    /// Blocks have arrived in the pool, or have left room there.
    pub progress: Notify,
    activity: watch::Sender<Activity>,
    /// When a lookup last hit, which a load will follow.
    last_hit: Mutex<Option<Instant>>,
    upkeep: Mutex<Upkeep>,
    /// Wakes reads that wait for a disk which has stopped answering.
    disk_is_hung: Notify,
}

#[derive(Debug, Default)]
struct Activity {
    is_paused: bool,
    /// Tasks whose transfers use the pool's memory.
    tasks: usize,
}

/// One of those tasks.
struct Busy(Arc<State>);

impl Busy {
    fn new(state: &Arc<State>) -> Self {
        state.tiers.activity.send_modify(|activity| activity.tasks += 1);
        Self(Arc::clone(state))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.tiers.activity.send_modify(|activity| activity.tasks -= 1);
    }
}

impl Tiers {
    pub fn new(disk: Option<Lower>, remote: Option<Lower>) -> Self {
        Self { disk, remote, ..Self::default() }
    }

    /// The faster first.
    pub fn each(&self) -> impl Iterator<Item = &Lower> {
        self.disk.iter().chain(&self.remote)
    }

    pub fn is_empty(&self) -> bool {
        self.each().next().is_none()
    }

    pub fn open_disk(&self) -> Option<&Disk> {
        self.disk.as_ref()?.disk()
    }

    /// Runs `work` with a test of whether the disk can be read for a block of one of `namespaces`.
    pub fn with_disk<T>(
        &self,
        namespaces: &[&Namespace],
        work: impl FnOnce(&dyn Fn(usize, &Key) -> bool) -> T,
    ) -> T {
        match self.disk.as_ref().filter(|tier| tier.can_read()).and_then(Lower::disk) {
            Some(disk) => disk.with_contents(namespaces, work),
            None => work(&|_, _| false),
        }
    }

    /// Has the remote tier keep this block's prefix, and the sparse blocks that go with it.
    fn note_use(&self, tip: Option<&Key>, windows: impl Iterator<Item = Window>) {
        if let (Some(tip), Some(_)) = (tip, &self.remote) {
            self.upkeep.lock().note_use(*tip, windows.collect());
        }
    }

    fn readable_remote(&self) -> Option<&Lower> {
        self.remote.as_ref().filter(|tier| tier.can_read())
    }

    /// Starts no more transfers, and returns when those in progress have ended.
    pub async fn pause(&self) {
        self.activity.send_modify(|activity| activity.is_paused = true);
        let _ = self.activity.subscribe().wait_for(|activity| activity.tasks == 0).await;
    }

    pub fn resume(&self) {
        self.activity.send_modify(|activity| activity.is_paused = false);
    }

    fn is_paused(&self) -> bool {
        self.activity.borrow().is_paused
    }
}

/// The background work. It never returns.
pub(crate) async fn run(state: &Arc<State>) {
    let writers = state.tiers.each().map(|tier| spill::write_queued(state, tier));
    let keep_time = async {
        let mut ticks = tokio::time::interval(TICK);
        // A process that was stopped for a while must not take its tiers for hung.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let can_read_disk = || state.tiers.disk.as_ref().is_none_or(Lower::can_read);
        let mut had_disk = can_read_disk();
        loop {
            ticks.tick().await;
            let has_disk = can_read_disk();
            if std::mem::replace(&mut had_disk, has_disk) != has_disk {
                journal::forget(state);
            }
            state.tiers.each().for_each(|tier| tier.tick(&state.cache));
            if state.tiers.disk.as_ref().is_some_and(Lower::is_hung) {
                state.tiers.disk_is_hung.notify_waiters();
            }
            state.cache.lock().expire(state.uptime());
            journal::gather(state);
        }
    };
    tokio::join!(futures_util::future::join_all(writers), keep_time, upkeep::run(state));
}

/// Gives the lower tiers a moment to finish their writes, before the daemon stops.
pub(crate) async fn flush(state: &State) {
    let written = async {
        while state.tiers.each().any(Lower::is_writing) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = tokio::time::timeout(FLUSH_PATIENCE, written).await;
    for tier in state.tiers.each() {
        if let blocks @ 1.. = tier.queue.lock().len() {
            tracing::warn!("stopping with {blocks} blocks not written to the {} tier", tier.name());
        }
    }
}
