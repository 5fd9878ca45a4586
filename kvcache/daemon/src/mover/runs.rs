//! Gathers queued blocks into runs, so that a tier which packs them gets few, large objects.
//!
//! A run is written once it fills a pack or ends a prompt. Otherwise it waits for more blocks for
//! as long as they keep coming, as they do while an engine prefills in chunks or generates.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use kvcache_core::{BlockRef, Cache, Key};
use kvcache_tier::{Packing, Profile};

use crate::state::State;
use crate::state::lower_tier::LowerTier;
use crate::state::tiers::TransferGuard;

/// A run that continues nothing recent waits only for the rest of the store that began it.
const FIRST_WAIT: Duration = Duration::from_millis(20);
/// Any other waits twice as long as its latest blocks took to come, within these limits.
const WAIT_MIN: Duration = Duration::from_millis(500);
const WAIT_MAX: Duration = Duration::from_secs(2);
const AGE_MAX: Duration = Duration::from_secs(10);
/// Runs hold this fraction of the pool, which is half of the staging area, or the tier's depth.
const POOL_FRACTION: u64 = 8;
/// This keeps each step short, since lookups wait for it.
const BLOCKS_MAX: usize = 2048;

/// A block that has left the write queue, and is kept in memory until it has been written.
pub(super) type Taken = (Key, BlockRef);

struct Run {
    blocks: Vec<Taken>,
    bytes: u64,
    parent: Option<Key>,
    ends_prompt: bool,
    started: Instant,
    due: Instant,
}

/// When the latest blocks of a chain came, and how long to wait for the next.
#[derive(Clone, Copy)]
struct Pace {
    arrived: Instant,
    wait: Duration,
}

pub(super) struct Runs<'a> {
    state: &'a State,
    tier: &'a LowerTier,
    packing: &'a dyn Packing,
    /// The runs that may still grow, and the pace of each recent chain, by their last keys.
    open: HashMap<Key, Run>,
    paces: HashMap<Key, Pace>,
    closed: Vec<Run>,
    /// A takeover must wait until the blocks are back in the queue.
    guard: Option<TransferGuard>,
}

impl<'a> Runs<'a> {
    pub fn new(state: &'a State, tier: &'a LowerTier, packing: &'a dyn Packing) -> Self {
        let (open, paces, closed, guard) = Default::default();
        Self { state, tier, packing, open, paces, closed, guard }
    }

    /// Takes more blocks from the queue, and returns those that should be written now.
    pub fn take_ready(&mut self) -> Vec<Taken> {
        let (mut cache, now) = (self.state.cache.lock(), Instant::now());
        let Profile { write_batch_bytes, write_depth, .. } = self.tier.profile;
        let pool_share = cache.pool_bytes() / POOL_FRACTION;
        let held = || self.open.values().chain(&self.closed);
        let mut bytes: u64 = held().map(|run| run.bytes).sum();
        let mut blocks: usize = held().map(|run| run.blocks.len()).sum();
        let mut latest = None;
        self.paces.retain(|_, pace| now < pace.arrived + WAIT_MAX);
        let is_full = loop {
            if blocks >= BLOCKS_MAX
                || bytes >= write_batch_bytes
                || (bytes >= pool_share && blocks >= write_depth)
            {
                break true;
            }
            let Some(taken) = self.tier.take_queued(&mut cache) else { break false };
            (bytes, blocks) = (bytes + cache.footprint(&taken.1), blocks + 1);
            latest = Some(taken.0);
            self.add(&cache, taken, now);
        };
        let is_urgent = std::mem::take(&mut self.tier.write_hints.lock().is_urgent);
        // When there is no more room, only the run that is just growing may wait for its end.
        let spared = latest.filter(|_| !self.closed.is_empty() || self.open.len() > 1);
        let is_ready = |last: &Key, run: &mut Run| {
            is_urgent || run.ends_prompt || run.due <= now || (is_full && Some(*last) != spared)
        };
        self.closed.extend(self.open.extract_if(is_ready).map(|(_, run)| run));
        let ready = self.take_closed();
        let is_holding = !self.open.is_empty() || !self.closed.is_empty();
        self.guard = is_holding.then(|| self.state.tiers.begin_transfer());
        ready
    }

    /// When the next run stops waiting for more blocks.
    pub fn next_due(&self) -> Option<Instant> {
        self.open.values().map(|run| run.due).min()
    }

    /// Returns every block to the front of the queue.
    pub fn put_back(&mut self) {
        let (mut cache, mut queue) = (self.state.cache.lock(), self.tier.write_queue.lock());
        let runs = self.closed.drain(..).chain(self.open.drain().map(|(_, run)| run));
        let (keys, references): (Vec<_>, Vec<_>) = runs.flat_map(|run| run.blocks).unzip();
        keys.iter().for_each(|key| queue.finish(key));
        queue.push_front(&mut cache, &keys);
        references.into_iter().for_each(|block| cache.release(block));
        self.guard = None;
    }

    fn add(&mut self, cache: &Cache, (key, reference): Taken, now: Instant) {
        let view = cache.view(&reference);
        // The pool knows no parents of sparse blocks.
        let parent = view
            .as_ref()
            .and_then(|view| view.parent.or_else(|| self.packing.parent(view.namespace, &key)));
        let has_room = |run: &Run| {
            view.as_ref().is_some_and(|view| {
                !self.packing.is_boundary(view.namespace, &key)
                    && run.blocks.len() < self.packing.pack_blocks_max(view.namespace)
            })
        };
        let mut run = match parent.and_then(|parent| self.open.remove(&parent)) {
            Some(run) if has_room(&run) => run,
            before => {
                self.closed.extend(before);
                Run { blocks: vec![], bytes: 0, parent, ends_prompt: false, started: now, due: now }
            }
        };
        let wait = match parent.and_then(|parent| self.paces.remove(&parent)) {
            None => FIRST_WAIT,
            Some(Pace { arrived, wait }) if now < arrived + FIRST_WAIT => wait,
            Some(Pace { arrived, .. }) => (2 * (now - arrived)).clamp(WAIT_MIN, WAIT_MAX),
        };
        self.paces.insert(key, Pace { arrived: now, wait });
        run.due = (now + wait).min(run.started + AGE_MAX);
        run.ends_prompt |= self.tier.write_hints.lock().prompt_ends.remove(&key);
        run.bytes += cache.footprint(&reference);
        run.blocks.push((key, reference));
        self.closed.extend(self.open.insert(key, run));
    }

    /// The end of a prompt is left until the run before it has been written. A host that waits for
    /// the prompt only samples it, and must not find the end while the middle is still on its way.
    fn take_closed(&mut self) -> Vec<Taken> {
        let is_middle = |run: &&Run| !run.ends_prompt;
        let middles = self.closed.iter().filter(is_middle).filter_map(|run| run.blocks.last());
        let middles = HashSet::<Key>::from_iter(middles.map(|(key, _)| *key));
        let is_free = |run: &mut Run| {
            !run.ends_prompt || run.parent.is_none_or(|parent| !middles.contains(&parent))
        };
        self.closed.extract_if(.., is_free).flat_map(|run| run.blocks).collect()
    }
}
