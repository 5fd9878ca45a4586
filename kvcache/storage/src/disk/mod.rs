//! The disk tier. No call here waits for the disk, except to open it.

mod breaker;
mod catalog;
mod folder;
mod format;
mod io;
mod keeper;
mod suspects;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use crossbeam_channel::Sender;
use kvcache_core::{ByteSize, Key, Namespace, NamespaceUsage};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::breaker::Breaker;
use self::catalog::Catalog;
use self::folder::Folder;
use self::io::{Queue, Transfer, Way};
use self::keeper::{Keeper, Task};
use self::suspects::Suspects;
use crate::{Block, Outcome, checksum_seed};

pub const SIZE_MIN: ByteSize = ByteSize(64 << 10);
/// Reads that the disk is given at once.
pub const READ_DEPTH: usize = 32;
/// Few, so that a read never finds many writes ahead of it.
pub const WRITE_DEPTH: usize = 4;
/// Linux moves less than 2 GiB in one call.
const BLOCK_BYTES_MAX: u64 = 1 << 30;
const QUEUED_REFRESHES_MAX: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// io_uring and direct I/O, each where the host allows it.
    #[default]
    Auto,
    /// Never io_uring.
    Threads,
    /// Neither.
    Buffered,
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "threads", "buffered"][*self as usize])
    }
}

impl FromStr for Io {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = |io: &Self| name.trim().eq_ignore_ascii_case(&io.to_string());
        let known = [Self::Auto, Self::Threads, Self::Buffered];
        known.into_iter().find(named).ok_or("use auto, threads or buffered")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub folder: PathBuf,
    /// For all of its files together.
    pub size: ByteSize,
    pub io: Io,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("a disk tier of {0} is too small: the least is {SIZE_MIN}")]
    TooSmall(ByteSize),
    #[error("the directory {0:?} is in use by another daemon: give each a --disk of its own")]
    InUse(PathBuf),
    #[error(
        "the directory {0:?} has format version {1}, and this release reads up to {known}: \
         upgrade kvcache, or choose another --disk",
        known = format::VERSION
    )]
    Newer(PathBuf, u32),
    #[error("cannot use the directory {0:?}: {1}")]
    Io(PathBuf, std::io::Error),
}

impl OpenError {
    /// Whether the disk is at fault, and not the settings.
    pub fn is_full_or_failing(&self) -> bool {
        let faults = [libc::ENOSPC, libc::EDQUOT, libc::EIO].map(Some);
        matches!(self, Self::Io(_, error) if faults.contains(&error.raw_os_error()))
    }
}

#[derive(Debug, Default)]
struct Shared {
    catalog: Mutex<Catalog>,
    capacity: u64,
    /// What the file system had room for, if that was less.
    room: Mutex<Option<u64>>,
    /// A disk that takes no writes can still be read.
    reads: Breaker,
    writes: Breaker,
    suspects: Mutex<Suspects>,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The size that it keeps to, while the file system has no room for more.
    pub room_bytes: Option<u64>,
    pub allocated_bytes: u64,
    pub used_bytes: u64,
    pub evicted_blocks: u64,
    pub namespaces: Vec<NamespaceUsage>,
}

#[derive(Debug)]
pub struct Disk {
    shared: Arc<Shared>,
    reads: Queue,
    tasks: Sender<Task>,
    is_direct: bool,
}

impl Disk {
    /// What [`Self::open`] would refuse, other than a directory that is in use.
    pub fn check(settings: &Settings) -> Result<(), OpenError> {
        if settings.size < SIZE_MIN {
            return Err(OpenError::TooSmall(settings.size));
        }
        folder::check_version(&settings.folder).map(drop)
    }

    pub fn open(settings: &Settings) -> Result<Self, OpenError> {
        Self::check(settings)?;
        let (folder, shelves) = Folder::open(&settings.folder, settings.io != Io::Buffered)?;
        let mut catalog = Catalog::new();
        for (shelf, entries) in shelves {
            catalog.add_shelf(shelf, entries);
        }
        let (catalog, capacity) = (Mutex::new(catalog), settings.size.0);
        let shared = Arc::new(Shared { catalog, capacity, ..Shared::default() });
        let start = || {
            let (is_direct, may_use_io_uring) = (folder.is_direct, settings.io == Io::Auto);
            let writes = Queue::start(Way::Write, WRITE_DEPTH, may_use_io_uring)?;
            let reads = Queue::start(Way::Read, READ_DEPTH, may_use_io_uring)?;
            let mut keeper = Keeper::new(Arc::clone(&shared), folder, writes);
            keeper.shrink_to_capacity()?;
            // Writes and clears are awaited one by one, and refreshes are counted.
            let (tasks, queued) = crossbeam_channel::unbounded();
            std::thread::Builder::new()
                .name("kvcache-disk".into())
                .spawn(move || keeper.run(&queued))?;
            Ok(Self { shared, reads, tasks, is_direct })
        };
        start().map_err(|error| OpenError::Io(settings.folder.clone(), error))
    }

    /// How it reaches the disk, in words.
    pub fn method(&self) -> String {
        let kind = if self.is_direct { "direct" } else { "buffered" };
        format!("{kind} I/O with {}", if self.reads.uses_io_uring { "io_uring" } else { "threads" })
    }

    pub fn can_read(&self) -> bool {
        !self.shared.reads.is_open()
    }

    pub fn can_write(&self) -> bool {
        !self.shared.writes.is_open()
    }

    /// Why it cannot do one or the other just now.
    pub fn fault(&self) -> Option<String> {
        let writes = self.shared.writes.fault().map(|cause| format!("it takes no writes: {cause}"));
        self.shared.reads.fault().or(writes)
    }

    /// Runs `work` with a test of whether the disk has a block of one of `namespaces`, by its place
    /// there. Keep it short: it holds a lock.
    pub fn with_contents<T>(
        &self,
        namespaces: &[&Namespace],
        work: impl FnOnce(&dyn Fn(usize, &Key) -> bool) -> T,
    ) -> T {
        let catalog = self.shared.catalog.lock();
        let spaces: Vec<_> = namespaces.iter().map(|namespace| catalog.space(namespace)).collect();
        work(&|place, key| spaces[place].is_some_and(|id| catalog.stored(id, key).is_some()))
    }

    /// Starts at once. The spans are in use until the answer comes, even if it is not awaited.
    pub fn read(
        &self,
        namespace: &Namespace,
        block: Block,
    ) -> impl Future<Output = Outcome> + use<> {
        let (reply, outcome) = oneshot::channel();
        let catalog = self.shared.catalog.lock();
        let space = catalog.space(namespace);
        match space.and_then(|space| catalog.stored(space, &block.key)) {
            None => drop(reply.send(Outcome::Absent)),
            Some(found @ (slot, expected)) => {
                let (shared, key) = (Arc::clone(&self.shared), block.key);
                let (shelf, offset) = catalog.place(slot);
                let own = Arc::clone(&shelf);
                let done = Box::new(move |checksum: std::io::Result<u64>| {
                    let _ = reply.send(match checksum {
                        Ok(checksum) if checksum == expected => {
                            shared.reads.note_success();
                            shared.suspects.lock().note_read(slot);
                            Outcome::Read
                        }
                        Err(error)
                            if error.kind() != std::io::ErrorKind::UnexpectedEof
                                && !shared.suspects.lock().is_bad(slot) =>
                        {
                            shared.reads.open(&error);
                            Outcome::Failed
                        }
                        _ => {
                            let mut catalog = shared.catalog.lock();
                            let space = catalog.space(&own.header.namespace);
                            // If the entry has gone, the slot was reused during the read.
                            if space.and_then(|space| catalog.stored(space, &key)) == Some(found) {
                                catalog.empty(slot);
                                Outcome::Corrupt
                            } else {
                                Outcome::Absent
                            }
                        }
                    });
                });
                let seed = checksum_seed(&namespace.digest, &key);
                drop(catalog);
                self.reads.submit(Transfer { shelf, offset, spans: block.spans, seed, done });
            }
        }
        async { outcome.await.unwrap_or(Outcome::Failed) }
    }

    /// Parents first. It leaves out those that it has, and returns how many it wrote, or
    /// `None` if the disk failed.
    pub async fn write(&self, namespace: Arc<Namespace>, blocks: Vec<Block>) -> Option<usize> {
        self.ask(|reply| Task::Write(namespace, blocks, reply)).await.flatten()
    }

    /// Records a use of these blocks, and returns those that the disk lacks.
    pub async fn refresh(&self, namespace: Arc<Namespace>, keys: Vec<Key>) -> Vec<Key> {
        if self.tasks.len() >= QUEUED_REFRESHES_MAX {
            return Vec::new();
        }
        self.ask(|reply| Task::Refresh(namespace, keys, reply)).await.unwrap_or_default()
    }

    /// Deletes the files of the namespaces that `is_chosen`, and returns how many blocks they had.
    pub async fn clear(
        &self,
        is_chosen: impl Fn(&Namespace) -> bool + Send + 'static,
    ) -> Result<u64, String> {
        let cleared = self.ask(|reply| Task::Clear(Box::new(is_chosen), reply)).await;
        cleared.ok_or("it has stopped")?.map_err(|error| error.to_string())
    }

    /// Each block that came or went since the last call. The first call starts the record.
    pub fn take_changes(&self) -> Vec<(Key, bool)> {
        self.shared.catalog.lock().changes.replace(Vec::new()).unwrap_or_default()
    }

    pub fn usage(&self) -> Usage {
        let catalog = self.shared.catalog.lock();
        let namespaces = catalog.namespaces();
        let bytes = |usage: &NamespaceUsage| usage.blocks * format::slot_bytes(&usage.namespace);
        Usage {
            room_bytes: *self.shared.room.lock(),
            allocated_bytes: catalog.allocated_bytes,
            used_bytes: namespaces.iter().map(bytes).sum(),
            evicted_blocks: catalog.evicted_blocks,
            namespaces,
        }
    }

    async fn ask<T>(&self, task: impl FnOnce(oneshot::Sender<T>) -> Task) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.tasks.send(task(reply));
        answer.await.ok()
    }
}

/// Whether two paths name one directory.
pub fn is_same_folder(first: &Path, second: &Path) -> bool {
    matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second)
}
