//! The disk tier: a directory of segment files, and a catalog in memory of where each block is.

mod bad_slots;
mod breaker;
mod buffers;
mod catalog;
mod folder;
mod format;
mod index_memory;
mod io;
mod prepare;
mod reader;
mod segment;
mod settings;
mod shared;
mod writer;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use crossbeam_channel::Sender;
use kvcache_core::{Key, Listing, Namespace, NamespaceUsage};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::catalog::Catalog;
use self::folder::Folder;
pub use self::index_memory::IndexMemory;
use self::io::{Direction, Queue};
use self::reader::DiskReader;
pub use self::settings::{Io, OpenError, SIZE_MIN, Settings};
use self::shared::Shared;
use self::writer::{DiskWriter, Task};
use crate::compression::Totals;
use crate::tier::{
    Block, Change, Eviction, Health, Profile, ReadResult, Scope, Selection, Tier, Usage,
    WriteResult,
};

const READ_DEPTH: usize = 32;
const WRITE_DEPTH: usize = 32;
/// On a busy host each thread that handles a batch must wait for a core, so batches are large. But
/// a read that starts may find a whole batch ahead of it.
const WRITE_BATCH_BYTES: u64 = 16 << 20;
const CHANGES_AT_ONCE: usize = 2048;
const QUEUED_TOUCHES_MAX: usize = 256;
/// How long the old daemon may take to unlock the directory after a takeover.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(30);
const UNLOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);
const OPEN_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct DiskTier {
    settings: Settings,
    index_memory: IndexMemory,
    /// This is empty while the directory is locked by the old daemon, or cannot be opened.
    disk: OnceLock<OpenDisk>,
    open_error: Arc<Mutex<Option<String>>>,
}

#[derive(Debug)]
struct OpenDisk {
    shared: Arc<Shared>,
    reader: DiskReader,
    writer: Sender<Task>,
    is_direct: bool,
    /// The blocks that were found, until [`Tier::open`] hands them to the daemon.
    listing: Mutex<Listing>,
}

impl DiskTier {
    /// If the `previous` daemon uses the same directory, opening it is left to [`Tier::open`].
    pub fn new(
        settings: &Settings,
        previous: Option<&Settings>,
        index_memory: IndexMemory,
    ) -> Result<Self, OpenError> {
        let (disk, open_error) = Default::default();
        let tier = Self { settings: settings.clone(), index_memory, disk, open_error };
        let real_path = |settings: &Settings| settings.folder.canonicalize().ok();
        if previous.and_then(real_path).is_some_and(|old| Some(old) == real_path(settings)) {
            return check(settings).map(|()| tier);
        }
        match OpenDisk::open(settings, index_memory) {
            Ok(disk) => drop(tier.disk.set(disk)),
            Err(error) if error.leaves_other_tiers_serving() => {
                *tier.open_error.lock() = Some(error.to_string());
            }
            Err(error) => return Err(error),
        }
        Ok(tier)
    }

    /// Retries on a plain thread, since the runtime would wait at shutdown for one that hangs.
    async fn keep_trying_to_open(&self) -> Option<OpenDisk> {
        let (settings, open_error) = (self.settings.clone(), Arc::clone(&self.open_error));
        let ((reply, opened), started) = (oneshot::channel(), Instant::now());
        let index_memory = self.index_memory;
        std::thread::spawn(move || {
            while !reply.is_closed() {
                std::thread::sleep(match OpenDisk::open(&settings, index_memory) {
                    Ok(disk) => return drop(reply.send(disk)),
                    Err(OpenError::InUse(_)) if started.elapsed() < UNLOCK_TIMEOUT => {
                        UNLOCK_POLL_INTERVAL
                    }
                    Err(error @ OpenError::IndexTooLarge(..)) => {
                        return *open_error.lock() = Some(error.to_string());
                    }
                    Err(error) => {
                        *open_error.lock() = Some(error.to_string());
                        OPEN_RETRY_INTERVAL
                    }
                });
            }
        });
        opened.await.ok()
    }

    /// Gives the writer thread a task, and waits for its reply.
    async fn ask_writer<T>(&self, task: impl FnOnce(oneshot::Sender<T>) -> Task) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.disk.get()?.writer.send(task(reply)).ok()?;
        answer.await.ok()
    }
}

/// Makes the checks that need no lock on the directory.
fn check(settings: &Settings) -> Result<(), OpenError> {
    if settings.size < SIZE_MIN {
        return Err(OpenError::TooSmall(settings.size));
    }
    folder::check_version(&settings.folder).map(drop)
}

impl OpenDisk {
    fn open(settings: &Settings, index_memory: IndexMemory) -> Result<Self, OpenError> {
        check(settings)?;
        let (folder, segments) = Folder::open(&settings.folder, settings.io != Io::Buffered)?;
        let shared = Arc::new(Shared::new(Catalog::new(), settings));
        let start = || {
            let (is_direct, may_use_io_uring) = (folder.is_direct, settings.io == Io::Auto);
            let writes = Queue::start(Direction::Write, WRITE_DEPTH, may_use_io_uring)?;
            let reads = Queue::start(Direction::Read, READ_DEPTH, may_use_io_uring)?;
            let reader = DiskReader::start(Arc::clone(&shared), reads)?;
            let mut thread = DiskWriter::new(Arc::clone(&shared), folder, writes)?;
            if !thread.load(&segments, index_memory)? {
                return Ok(None);
            }
            let listing = shared.catalog.lock().start_listing().into();
            // The queue stays short: callers await each write and removal, and touches are limited.
            let (writer, tasks) = crossbeam_channel::unbounded();
            (std::thread::Builder::new().name("kvcache-disk".into()))
                .spawn(move || thread.run(&tasks))?;
            Ok(Some(Self { shared, reader, writer, is_direct, listing }))
        };
        let disk = start().map_err(|error| OpenError::Io(settings.folder.clone(), error))?;
        disk.ok_or_else(|| OpenError::IndexTooLarge(settings.folder.clone(), index_memory.limit))
    }
}

#[async_trait]
impl Tier for DiskTier {
    fn profile(&self) -> Profile {
        Profile {
            name: "disk",
            scope: Scope::Local,
            eviction: Eviction::ByLastUse,
            write_depth: WRITE_DEPTH,
            write_batch_bytes: WRITE_BATCH_BYTES,
            keys_per_query: usize::MAX,
        }
    }

    fn health(&self) -> Health {
        match self.disk.get() {
            Some(OpenDisk { shared, .. }) => {
                Health { read_fault: shared.reads.fault(), write_fault: shared.writes.fault() }
            }
            None => self.open_error.lock().clone().map(Health::down).unwrap_or_default(),
        }
    }

    fn usage(&self) -> Usage {
        let (folder, capacity_bytes) = (self.settings.folder.display(), self.settings.size.0);
        let Some(disk) = self.disk.get() else {
            let location = format!("{folder} (not open)");
            return Usage { location, capacity_bytes, ..Usage::default() };
        };
        let kind = if disk.is_direct { "direct" } else { "buffered" };
        let engine = if disk.reader.queue.uses_io_uring { "io_uring" } else { "threads" };
        let catalog = disk.shared.catalog.lock();
        let namespaces = catalog.namespaces();
        let capacity_bytes =
            if catalog.is_index_full() { catalog.allocated_bytes } else { capacity_bytes };
        let bytes = |usage: &NamespaceUsage| usage.blocks * format::slot_bytes(&usage.namespace);
        let (raw_bytes, used_bytes) = (namespaces.iter().map(bytes).sum(), catalog.used_bytes);
        Usage {
            location: format!("{folder} ({kind} I/O with {engine})"),
            capacity_bytes: disk.shared.reduced_capacity.lock().unwrap_or(capacity_bytes),
            allocated_bytes: catalog.allocated_bytes,
            used_bytes,
            evicted_blocks: catalog.evicted_blocks,
            namespaces,
            compression: Totals { raw_bytes, stored_bytes: used_bytes },
        }
    }

    fn read_depth(&self, _: &Namespace) -> usize {
        READ_DEPTH
    }

    async fn open(&self) -> Listing {
        if self.disk.get().is_none()
            && let Some(disk) = self.keep_trying_to_open().await
        {
            let _ = self.disk.set(disk);
        }
        self.disk.get().map(|disk| std::mem::take(&mut *disk.listing.lock())).unwrap_or_default()
    }

    fn take_changes(&self) -> Vec<Change> {
        let take = |disk: &OpenDisk| disk.shared.catalog.lock().take_changes(CHANGES_AT_ONCE);
        self.disk.get().map(take).unwrap_or_default()
    }

    async fn contains(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool> {
        let catalog = self.disk.get().map(|disk| disk.shared.catalog.lock());
        let has = |key| catalog.as_ref().and_then(|own| own.lookup(namespace, key)).is_some();
        keys.iter().map(has).collect()
    }

    async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult {
        let Some(disk) = self.disk.get() else { return ReadResult::Failed };
        disk.reader.read(namespace, block).await
    }

    async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult> {
        let count = blocks.len();
        let results = self.ask_writer(|reply| Task::Write(namespace.clone(), blocks, reply)).await;
        results.flatten().unwrap_or_else(|| vec![WriteResult::Failed; count])
    }

    async fn touch(&self, namespace: &Namespace, keys: &[Key]) -> Vec<Key> {
        if self.disk.get().is_none_or(|disk| disk.writer.len() >= QUEUED_TOUCHES_MAX) {
            return Vec::new();
        }
        let task = |reply| Task::Touch(namespace.clone(), keys.to_vec(), reply);
        self.ask_writer(task).await.unwrap_or_default()
    }

    /// This also covers any write in progress, since one thread does both in order.
    async fn remove(&self, selection: &Selection) -> Result<u64, String> {
        match self.ask_writer(|reply| Task::Remove(selection.clone(), reply)).await {
            Some(removed) => removed.map_err(|error| error.to_string()),
            None => Err(self.health().fault().unwrap_or("it is not open".into())),
        }
    }
}
