//! One tier below DRAM, with the queues and measurements that the daemon keeps for it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use kvcache_core::{BlockRef, Cache, Key, Namespace, TierId};
use kvcache_proto::v1;
use kvcache_tier::{Block, Health, Profile, ReadResult, Scope, Settings, Tier, WriteResult};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::meter::Meter;
use super::refresh_queue::RefreshQueue;
use super::write_queue::WriteQueue;

/// A local tier that finishes no transfer for this many ticks is not used until it does.
const HUNG_TICKS: u32 = 30;
/// A shared tier is not asked again this soon for a block that it lacked.
const MISS_LIFETIME: Duration = Duration::from_secs(2);
/// A prompt that is never stored leaves its end behind, so the set is emptied at this size.
const PROMPT_ENDS_MAX: usize = 1 << 14;
/// The most evicted blocks that are skipped in one step, since lookups wait for it.
const SKIPPED_AT_ONCE: usize = 1024;

#[derive(Debug)]
pub(crate) struct LowerTier {
    pub id: TierId,
    pub settings: Settings,
    pub profile: Profile,
    pub backend: Box<dyn Tier>,
    pub read_latency_name: String,
    pub totals: Mutex<v1::Tier>,
    pub write_queue: Mutex<WriteQueue>,
    /// This wakes the task that empties the write queue.
    pub wake_writer: Notify,
    pub write_hints: Mutex<WriteHints>,
    /// Only a shared tier uses this.
    pub refresh_queue: Mutex<RefreshQueue>,
    activity: Mutex<Activity>,
}

/// Tells the writer of a tier that packs blocks when to stop waiting for more of them.
#[derive(Debug, Default)]
pub(crate) struct WriteHints {
    /// The last keys of the prompts that engines are computing.
    pub prompt_ends: HashSet<Key>,
    /// The blocks that wait are in the way of other work.
    pub is_urgent: bool,
}

#[derive(Debug, Default)]
struct Activity {
    is_open: bool,
    reads: Meter,
    is_writing: bool,
    /// How many ticks have passed with I/O running, since any I/O last ended.
    silent_ticks: u32,
    recent_misses: HashMap<Key, Instant>,
    has_logged_fault: bool,
}

impl LowerTier {
    pub fn new(id: TierId, settings: Settings, backend: Box<dyn Tier>) -> Self {
        let profile = backend.profile();
        let (totals, write_queue, wake_writer, write_hints, refresh_queue, activity) =
            Default::default();
        let read_latency_name = format!("{}_read", profile.name);
        Self {
            id,
            settings,
            profile,
            backend,
            read_latency_name,
            totals,
            write_queue,
            wake_writer,
            write_hints,
            refresh_queue,
            activity,
        }
    }

    pub fn name(&self) -> &'static str {
        self.profile.name
    }

    pub fn is_shared(&self) -> bool {
        self.profile.scope == Scope::Shared
    }

    /// Waits until the tier can be used, and gives the cache its listing.
    pub async fn open(&self, cache: &Mutex<Cache>) {
        let listing = self.backend.open().await;
        if !self.is_shared() {
            *cache.lock().listing_mut(self.id) = listing;
        }
        self.activity.lock().is_open = true;
    }

    pub fn is_open(&self) -> bool {
        self.activity.lock().is_open
    }

    /// Whether the tier is expected to open soon. One that has failed to open does not count.
    pub fn is_opening(&self) -> bool {
        !self.is_open() && self.health().read_fault.is_none()
    }

    pub fn is_hung(&self) -> bool {
        !self.is_shared() && self.activity.lock().silent_ticks >= HUNG_TICKS
    }

    pub fn can_read(&self) -> bool {
        self.is_open() && self.health().read_fault.is_none()
    }

    pub fn can_write(&self) -> bool {
        self.is_open() && self.health().write_fault.is_none()
    }

    fn health(&self) -> Health {
        match self.is_hung() {
            true => Health::down(format!("the {} does not answer", self.name())),
            false => self.backend.health(),
        }
    }

    pub fn is_reading(&self) -> bool {
        self.activity.lock().reads.is_running()
    }

    /// Whether blocks are being written, or will be soon.
    pub fn is_writing(&self) -> bool {
        self.can_write() && (self.write_queue.lock().len() > 0 || self.activity.lock().is_writing)
    }

    /// The bytes a second that the tier reads, if that has been measured lately.
    pub fn read_rate(&self) -> Option<f64> {
        self.activity.lock().reads.rate()
    }

    /// The bytes a second of all its reads so far, or zero.
    pub fn lifetime_read_rate(&self) -> f64 {
        self.activity.lock().reads.lifetime.rate()
    }

    /// Whether a shared tier is worth trying for this block. A local tier has a listing for that.
    pub fn may_have(&self, key: &Key) -> bool {
        self.is_shared() && !self.activity.lock().recent_misses.contains_key(key)
    }

    pub fn forget_misses(&self, keys: &[Key]) {
        let misses = &mut self.activity.lock().recent_misses;
        if !misses.is_empty() {
            keys.iter().for_each(|key| _ = misses.remove(key));
        }
    }

    /// The caller must await this to its end.
    pub async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult {
        self.await_read(namespace, block.key, self.backend.read(namespace, block)).await
    }

    /// Counts and times the read of one block.
    pub async fn await_read(
        &self,
        namespace: &Namespace,
        key: Key,
        read: impl Future<Output = ReadResult>,
    ) -> ReadResult {
        self.activity.lock().reads.begin();
        let result = read.await;
        let bytes = if result == ReadResult::Read { namespace.block_bytes() } else { 0 };
        let mut activity = self.activity.lock();
        activity.reads.end(bytes);
        activity.silent_ticks = 0;
        if bytes == 0 && self.is_shared() {
            activity.recent_misses.insert(key, Instant::now());
        }
        let mut totals = self.totals.lock();
        totals.loaded_bytes += bytes;
        totals.corrupt_blocks += u64::from(result == ReadResult::Corrupt);
        result
    }

    /// The caller must await this to its end.
    pub async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult> {
        self.activity.lock().is_writing = true;
        let results = self.backend.write(namespace, blocks).await;
        let written = results.iter().filter(|&&result| result == WriteResult::Written).count();
        self.totals.lock().stored_bytes += written as u64 * namespace.block_bytes();
        let mut activity = self.activity.lock();
        (activity.is_writing, activity.silent_ticks) = (false, 0);
        results
    }

    /// Queues those of the blocks that are in memory for writing.
    pub fn enqueue(&self, cache: &mut Cache, keys: &[Key]) {
        if !keys.is_empty() {
            self.totals.lock().dropped_blocks += self.write_queue.lock().push_back(cache, keys);
            self.wake_writer.notify_one();
        }
    }

    /// Takes the next block that is still in memory from the write queue.
    pub fn take_queued(&self, cache: &mut Cache) -> Option<(Key, BlockRef)> {
        let mut queue = self.write_queue.lock();
        for _ in 0..SKIPPED_AT_ONCE {
            match queue.pop(cache)? {
                (key, Some(reference)) => return Some((key, reference)),
                (key, None) => queue.finish(&key),
            }
            self.totals.lock().dropped_blocks += 1;
        }
        self.wake_writer.notify_one();
        None
    }

    /// Tells a tier that packs blocks of a prompt, whose blocks from `from` on it may be asked for.
    pub fn note_prompt(&self, namespace: &Namespace, keys: &[Key], from: usize) {
        let Some(packing) = self.backend.packing() else { return };
        packing.note_chain(namespace, keys, from);
        let ends = &mut self.write_hints.lock().prompt_ends;
        if ends.len() >= PROMPT_ENDS_MAX {
            ends.clear();
        }
        ends.extend(keys.last().filter(|_| from < keys.len()));
    }

    /// Does the tier's regular housekeeping, and logs when it fails or recovers.
    pub async fn tick(&self, cache: &Mutex<Cache>) {
        let is_down = !self.can_write() && !self.is_opening();
        let release_some = || {
            let (mut cache, mut queue) = (cache.lock(), self.write_queue.lock());
            (is_down || queue.is_behind() || queue.has_waited_too_long())
                && queue.release_some(&mut cache)
        };
        while release_some() {
            tokio::task::yield_now().await;
        }
        self.wake_writer.notify_one();
        let (fault, name) = (self.health().fault(), self.name());
        let mut activity = self.activity.lock();
        activity.silent_ticks += u32::from(activity.reads.is_running() || activity.is_writing);
        activity.recent_misses.retain(|_, since| since.elapsed() < MISS_LIFETIME);
        match (std::mem::replace(&mut activity.has_logged_fault, fault.is_some()), fault) {
            (false, Some(fault)) => tracing::warn!("serving without the {name} tier: {fault}"),
            (true, None) => tracing::info!("the {name} tier is back"),
            _ => {}
        }
    }

    pub fn report(&self) -> v1::Tier {
        let (usage, totals) = (self.backend.usage(), self.totals.lock().clone());
        v1::Tier {
            location: usage.location,
            capacity_bytes: usage.capacity_bytes,
            ready_bytes: usage.allocated_bytes,
            used_bytes: usage.used_bytes,
            blocks: usage.namespaces.iter().map(|usage| usage.blocks).sum(),
            evicted_blocks: usage.evicted_blocks,
            fault: self.health().fault().unwrap_or_default(),
            queued_blocks: self.write_queue.lock().len(),
            read_bytes_per_second: self.read_rate().unwrap_or(0.0),
            compression_ratio: usage.compression.ratio().unwrap_or(0.0),
            ..totals
        }
    }
}
