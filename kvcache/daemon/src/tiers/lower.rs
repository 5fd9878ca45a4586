//! One tier below DRAM: its store, its health and its figures.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kvcache_core::{Cache, Key, Namespace};
use kvcache_proto::v1;
use kvcache_storage::disk::{self, Disk, OpenError};
use kvcache_storage::remote::{self, Remote};
use kvcache_storage::{Block, Outcome};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::meter::Meter;
use super::queue::Queue;
use crate::Error;

/// A disk that ends no transfer for this many ticks is left out until it does.
const HUNG_TICKS: u32 = 30;
/// Keeps loads from asking the store for a block again and again.
const MISSING_FOR: Duration = Duration::from_secs(2);
/// How long a daemon that has handed over may take to let go of its directory.
const UNLOCK_PATIENCE: Duration = Duration::from_secs(30);
const OPEN_RETRY_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
struct Opening {
    disk: OnceLock<Disk>,
    /// Why the last attempt failed.
    error: Mutex<Option<String>>,
}

#[derive(Debug)]
enum Store {
    Disk(disk::Settings, Arc<Opening>),
    Remote(Box<remote::Settings>, Box<Remote>),
}

#[derive(Debug)]
pub(crate) struct Lower {
    store: Store,
    pub totals: Mutex<v1::Tier>,
    pub(super) queue: Mutex<Queue>,
    pub(super) queued: Notify,
    health: Mutex<Health>,
}

#[derive(Debug, Default)]
struct Health {
    reads: Meter,
    is_writing: bool,
    /// Since a transfer last ended, while any was running.
    silent_ticks: u32,
    missing: HashMap<Key, Instant>,
    logged_fault: Option<String>,
}

impl Lower {
    fn new(store: Store) -> Self {
        let (totals, queue, queued, health) = Default::default();
        Self { store, totals, queue, queued, health }
    }

    /// A disk that is full or failing gives a tier that is off until it can be opened.
    pub fn on_disk(settings: &disk::Settings) -> Result<Self, Error> {
        let opening = match Disk::open(settings) {
            Ok(disk) => Opening { disk: disk.into(), ..Opening::default() },
            Err(error) if !error.is_full_or_failing() => return Err(error.into()),
            Err(error) => Opening { error: Some(error.to_string()).into(), ..Opening::default() },
        };
        Ok(Self::new(Store::Disk(settings.clone(), opening.into())))
    }

    /// For the directory of a daemon that is still running. See [`Self::open_when_free`].
    pub fn on_disk_later(settings: &disk::Settings) -> Result<Self, Error> {
        Disk::check(settings)?;
        Ok(Self::new(Store::Disk(settings.clone(), Arc::default())))
    }

    /// Keeps trying in the background, if its disk is not open.
    pub fn open_when_free(&self) {
        let (Store::Disk(settings, cell), None) = (&self.store, self.disk()) else { return };
        let (settings, cell, started) = (settings.clone(), Arc::downgrade(cell), Instant::now());
        std::thread::spawn(move || {
            while let Some(cell) = cell.upgrade() {
                std::thread::sleep(match Disk::open(&settings) {
                    Ok(disk) => return drop(cell.disk.set(disk)),
                    Err(OpenError::InUse(_)) if started.elapsed() < UNLOCK_PATIENCE => {
                        Duration::from_millis(2)
                    }
                    Err(error) => {
                        *cell.error.lock() = Some(error.to_string());
                        OPEN_RETRY_WAIT
                    }
                });
            }
        });
    }

    pub fn at_remote(settings: &remote::Settings) -> Result<Self, Error> {
        Ok(Self::new(Store::Remote(settings.clone().into(), Remote::start(settings)?.into())))
    }

    pub fn name(&self) -> &'static str {
        if self.remote().is_some() { "remote" } else { "disk" }
    }

    pub fn disk(&self) -> Option<&Disk> {
        let Store::Disk(_, cell) = &self.store else { return None };
        cell.disk.get()
    }

    pub fn remote(&self) -> Option<&Remote> {
        if let Store::Remote(_, remote) = &self.store { Some(remote) } else { None }
    }

    pub fn disk_settings(&self) -> Option<&disk::Settings> {
        if let Store::Disk(settings, _) = &self.store { Some(settings) } else { None }
    }

    pub fn remote_settings(&self) -> Option<&remote::Settings> {
        if let Store::Remote(settings, _) = &self.store { Some(settings) } else { None }
    }

    /// Whether its disk is about to open. One that has failed to does not count.
    pub fn is_opening(&self) -> bool {
        let is_awaited = |own: &Opening| own.disk.get().is_none() && own.error.lock().is_none();
        matches!(&self.store, Store::Disk(_, cell) if is_awaited(cell))
    }

    fn fault(&self) -> Option<String> {
        match &self.store {
            Store::Remote(_, remote) => remote.fault(),
            Store::Disk(..) if self.is_hung() => Some("the disk does not answer".into()),
            Store::Disk(_, cell) => {
                cell.disk.get().map_or_else(|| cell.error.lock().clone(), Disk::fault)
            }
        }
    }

    pub(super) fn is_hung(&self) -> bool {
        self.health.lock().silent_ticks >= HUNG_TICKS
    }

    pub fn can_read(&self) -> bool {
        match self.remote() {
            Some(remote) => remote.can_read(),
            None => self.disk().is_some_and(Disk::can_read) && !self.is_hung(),
        }
    }

    pub fn can_write(&self) -> bool {
        match self.remote() {
            Some(remote) => remote.can_write(),
            None => self.disk().is_some_and(Disk::can_write) && !self.is_hung(),
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        self.health.lock().reads.is_running()
    }

    /// Whether blocks are on their way there.
    pub fn is_writing(&self) -> bool {
        self.can_write() && (self.queue.lock().len() > 0 || self.health.lock().is_writing)
    }

    /// In bytes a second, if it has been measured lately.
    pub(super) fn read_rate(&self) -> Option<f64> {
        self.health.lock().reads.rate()
    }

    /// How many reads to ask for at once: twice what the store is given, so that it never idles.
    pub(super) fn read_ahead(&self, namespace: &Namespace) -> usize {
        2 * self.remote().map_or(disk::READ_DEPTH, |remote| remote.read_depth(namespace))
    }

    pub(super) fn write_depth(&self) -> usize {
        self.remote().map_or(disk::WRITE_DEPTH, Remote::write_depth)
    }

    pub(super) fn has_missed(&self, key: &Key) -> bool {
        self.health.lock().missing.contains_key(key)
    }

    pub(super) fn forget_misses(&self, keys: &[Key]) {
        let missing = &mut self.health.lock().missing;
        if !missing.is_empty() {
            keys.iter().for_each(|key| _ = missing.remove(key));
        }
    }

    /// Must be awaited to its end.
    pub(super) async fn read(&self, namespace: &Namespace, block: Block) -> Outcome {
        let key = block.key;
        self.health.lock().reads.begin();
        let outcome = match (self.disk(), self.remote()) {
            (Some(disk), _) => disk.read(namespace, block).await,
            (_, Some(remote)) => remote.read(namespace, block).await,
            _ => Outcome::Failed,
        };
        let bytes = if outcome == Outcome::Read { namespace.block_bytes() } else { 0 };
        let mut health = self.health.lock();
        health.reads.end(bytes);
        health.silent_ticks = 0;
        if bytes == 0 && self.remote().is_some() {
            health.missing.insert(key, Instant::now());
        }
        let mut totals = self.totals.lock();
        totals.loaded_bytes += bytes;
        totals.corrupt_blocks += u64::from(outcome == Outcome::Corrupt);
        outcome
    }

    /// Parents first. Returns whether each is done with, and need not be tried again.
    pub(super) async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<bool> {
        let (block_bytes, mut done) = (namespace.block_bytes(), vec![true; blocks.len()]);
        self.health.lock().is_writing = true;
        let written = match (self.disk(), self.remote()) {
            (Some(disk), _) => {
                let written = disk.write(namespace.clone().into(), blocks).await;
                done.fill(written.is_some());
                written.unwrap_or(0)
            }
            (_, Some(remote)) => {
                done = join_all(blocks.into_iter().map(|b| remote.write(namespace, b))).await;
                done.iter().filter(|&&done| done).count()
            }
            _ => 0,
        };
        self.totals.lock().stored_bytes += written as u64 * block_bytes;
        let mut health = self.health.lock();
        (health.is_writing, health.silent_ticks) = (false, 0);
        done
    }

    pub(super) fn tick(&self, cache: &Mutex<Cache>) {
        let mut cache = cache.lock();
        self.queue.lock().lapse(&mut cache, !self.can_write() && !self.is_opening());
        drop(cache);
        self.queued.notify_one();
        let (fault, name) = (self.fault(), self.name());
        let mut health = self.health.lock();
        health.silent_ticks += u32::from(health.reads.is_running() || health.is_writing);
        health.missing.retain(|_, since| since.elapsed() < MISSING_FOR);
        match (std::mem::replace(&mut health.logged_fault, fault.clone()), fault) {
            (None, Some(fault)) => tracing::warn!("serving without the {name} tier: {fault}"),
            (Some(_), None) => tracing::info!("the {name} tier is back"),
            _ => {}
        }
    }

    /// Those that wait to be written, in order.
    pub fn unwritten(&self) -> Vec<Key> {
        self.queue.lock().keys().collect()
    }

    /// Has these blocks written, if the pool has them.
    pub fn enqueue(&self, cache: &mut Cache, keys: &[Key]) {
        if !keys.is_empty() {
            self.totals.lock().dropped_blocks += self.queue.lock().extend(cache, keys);
            self.queued.notify_one();
        }
    }

    pub fn report(&self) -> v1::Tier {
        let mut tier = self.totals.lock().clone();
        (tier.fault, tier.queued_blocks) =
            (self.fault().unwrap_or_default(), self.queue.lock().len());
        tier.read_bytes_per_second = self.read_rate().unwrap_or(0.0);
        match &self.store {
            Store::Remote(settings, _) => tier.location = settings.address.to_string(),
            Store::Disk(settings, _) => {
                let usage = self.disk().map(Disk::usage).unwrap_or_default();
                let method = self.disk().map_or("not open".into(), Disk::method);
                tier.location = format!("{} ({method})", settings.folder.display());
                (tier.capacity_bytes, tier.ready_bytes) =
                    (usage.room_bytes.unwrap_or(settings.size.0), usage.allocated_bytes);
                (tier.used_bytes, tier.evicted_blocks) = (usage.used_bytes, usage.evicted_blocks);
                tier.blocks = usage.namespaces.iter().map(|held| held.blocks).sum();
            }
        }
        tier
    }
}
