//! The thread that changes the directory. It holds the catalog's lock only to decide.
//!
//! A slot's old entry is erased before its data is overwritten, and its new one is written after
//! the data. So wherever the process dies, each entry describes its slot.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use kvcache_core::{ByteSize, Key, Namespace};
use tokio::sync::oneshot;

use super::catalog::{ShelfId, Slot, SpaceId};
use super::folder::{Folder, Shelf};
use super::format::{ENTRY_BYTES, Header, PAGE_BYTES, slot_bytes};
use super::io::{Queue, Transfer};
use super::{BLOCK_BYTES_MAX, Shared};
use crate::{Block, checksum_seed};

/// Space moves between namespaces a shelf at a time.
const SHELVES: u64 = 256;
const SHELF_BYTES_MIN: u64 = 4 << 20;
/// Bounds how long adding or removing one keeps lookups waiting.
const SHELF_SLOTS_MAX: u64 = 1 << 16;
const KEYS_UNDER_ONE_LOCK: usize = 256;
const PAGES_UNDER_ONE_LOCK: usize = 32;
const SAVE_USES_AFTER: Duration = Duration::from_secs(1);
/// After the file system has refused a shelf, the tier reuses its own slots for this long.
const GROWTH_PAUSE: Duration = Duration::from_secs(1);
/// A shelf is cut to fit the room that there is, down to this fraction.
const SHELF_CUT_MAX: u32 = 16;

pub type Choice = Box<dyn Fn(&Namespace) -> bool + Send>;

pub enum Task {
    /// Answers with the number of blocks written, unless the disk failed.
    Write(Arc<Namespace>, Vec<Block>, oneshot::Sender<Option<usize>>),
    /// Answers with the keys that are absent.
    Refresh(Arc<Namespace>, Vec<Key>, oneshot::Sender<Vec<Key>>),
    Clear(Choice, oneshot::Sender<io::Result<u64>>),
}

pub struct Keeper {
    shared: Arc<Shared>,
    folder: Folder,
    writes: Queue,
    /// When the file system last refused a shelf.
    refused_at: Option<Instant>,
    /// A shelf has been given up for room, and none has been made since.
    has_lost_a_shelf: bool,
}

impl Keeper {
    pub fn new(shared: Arc<Shared>, folder: Folder, writes: Queue) -> Self {
        Self { shared, folder, writes, refused_at: None, has_lost_a_shelf: false }
    }

    pub fn run(mut self, tasks: &Receiver<Task>) {
        loop {
            match tasks.recv_timeout(SAVE_USES_AFTER) {
                Ok(Task::Write(namespace, blocks, reply)) => {
                    let written = self.write(&namespace, blocks);
                    match &written {
                        Ok(0) => {}
                        Ok(_) => self.shared.writes.note_success(),
                        Err(error) => self.shared.writes.open(error),
                    }
                    let _ = reply.send(written.ok());
                }
                Ok(Task::Refresh(namespace, keys, reply)) => {
                    let _ = reply.send(self.refresh(&namespace, keys));
                }
                Ok(Task::Clear(is_chosen, reply)) => drop(reply.send(self.clear(&is_chosen))),
                Err(RecvTimeoutError::Timeout) => {
                    self.save_index().unwrap_or_else(|error| self.shared.writes.open(&error));
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let _ = self.save_index();
    }

    /// For a directory that an earlier daemon had with a larger size.
    pub fn shrink_to_capacity(&mut self) -> io::Result<()> {
        while self.shared.catalog.lock().allocated_bytes > self.shared.capacity {
            let Some(shelf) = self.shared.catalog.lock().staler_shelf(None) else { break };
            self.remove_shelf(shelf)?;
        }
        Ok(())
    }

    fn write(&mut self, namespace: &Namespace, blocks: Vec<Block>) -> io::Result<usize> {
        let mut claimed = Vec::new();
        for block in blocks {
            claimed.extend(self.claim(namespace, &block).map(|slot| (slot, block)));
        }
        if let Err(error) = self.save_index() {
            claimed.iter().for_each(|(slot, _)| self.shared.catalog.lock().empty(*slot));
            return Err(error);
        }
        let (report, reports) = mpsc::channel();
        for (slot, Block { key, spans, .. }) in claimed {
            let ((shelf, offset), report) =
                (self.shared.catalog.lock().place(slot), report.clone());
            let done = Box::new(move |checksum| drop(report.send((slot, checksum))));
            let seed = checksum_seed(&namespace.digest, &key);
            self.writes.submit(Transfer { shelf, offset, spans, seed, done });
        }
        drop(report);
        // All of them, even after an error: the caller lets go of the slots when this returns.
        let written: Vec<_> = reports.into_iter().collect();
        let (mut count, mut failure, mut catalog) = (0, None, self.shared.catalog.lock());
        for (slot, checksum) in written {
            match checksum {
                Ok(checksum) => {
                    catalog.publish(slot, checksum);
                    count += 1;
                }
                Err(error) => {
                    catalog.empty(slot);
                    failure = Some(error);
                }
            }
        }
        drop(catalog);
        self.save_index()?;
        failure.map_or(Ok(count), Err)
    }

    fn claim(&mut self, namespace: &Namespace, block: &Block) -> Option<Slot> {
        let catalog = self.shared.catalog.lock();
        let space = catalog.space(namespace);
        let knows = |key| space.is_some_and(|space| catalog.knows(space, key));
        if knows(&block.key) || !block.parent.as_ref().is_none_or(knows) {
            return None;
        }
        let with_room = space.filter(|&space| catalog.has_free_slot(space));
        drop(catalog);
        let space = match with_room {
            Some(space) => Some(space),
            None => self.add_shelf(namespace, space).or(space),
        };
        self.shared.catalog.lock().claim(space?, &block.key, block.parent.as_ref())
    }

    /// From space that is left, or from a namespace whose blocks are staler than this one's.
    fn add_shelf(&mut self, namespace: &Namespace, space: Option<SpaceId>) -> Option<SpaceId> {
        let capacity = self.shared.capacity;
        let each = slot_bytes(namespace) + ENTRY_BYTES as u64;
        let slots_in = |bytes: u64| bytes.saturating_sub(2 * PAGE_BYTES as u64) / each;
        let is_paused = self.refused_at.is_some_and(|at| at.elapsed() < GROWTH_PAUSE);
        if is_paused || slots_in(capacity) == 0 || namespace.block_bytes() > BLOCK_BYTES_MAX {
            return None;
        }
        let usual = (capacity / SHELVES).max(SHELF_BYTES_MIN).min(capacity / 4);
        loop {
            let allocated = self.shared.catalog.lock().allocated_bytes;
            let room = slots_in(capacity.saturating_sub(allocated));
            if room > 0 {
                let slots = slots_in(usual).clamp(1, SHELF_SLOTS_MAX).min(room) as u32;
                let error = match self.create_shelf(namespace, slots) {
                    Ok(shelf) => {
                        if !std::mem::take(&mut self.has_lost_a_shelf)
                            && self.shared.room.lock().take().is_some()
                        {
                            tracing::info!("the disk tier can grow again");
                        }
                        self.refused_at = None;
                        return Some(self.shared.catalog.lock().add_shelf(shelf, Vec::new()));
                    }
                    Err(error) => error,
                };
                self.note_refusal(allocated, &error);
                // Only a full file system gains by the loss of a shelf, and only once.
                let is_full = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
                if self.has_lost_a_shelf || !is_full.contains(&error.kind()) {
                    return None;
                }
            }
            let stale = self.shared.catalog.lock().staler_shelf(space)?;
            self.has_lost_a_shelf |= room > 0;
            let removed = self.remove_shelf(stale);
            let blocks = removed.inspect_err(|error| self.shared.writes.open(error)).ok()?;
            self.shared.catalog.lock().evicted_blocks += blocks;
        }
    }

    /// A smaller one, if the file system has no room for `slots`.
    fn create_shelf(&mut self, namespace: &Namespace, slots: u32) -> io::Result<Shelf> {
        let mut tried = slots;
        loop {
            match self.folder.create_shelf(Header { namespace: namespace.clone(), slots: tried }) {
                Err(_) if tried / 2 >= slots.div_ceil(SHELF_CUT_MAX) => tried /= 2,
                result => return result,
            }
        }
    }

    fn note_refusal(&mut self, allocated: u64, error: &io::Error) {
        self.refused_at = Some(Instant::now());
        if self.shared.room.lock().replace(allocated).is_none() {
            let size = ByteSize(allocated);
            tracing::warn!("the disk tier keeps to {size} until it can grow again: {error}");
        }
    }

    fn remove_shelf(&mut self, shelf: ShelfId) -> io::Result<u64> {
        let (number, blocks) = self.shared.catalog.lock().remove_shelf(shelf);
        self.folder.remove_shelf(number).map(|()| blocks)
    }

    fn refresh(&self, namespace: &Namespace, keys: Vec<Key>) -> Vec<Key> {
        let mut catalog = self.shared.catalog.lock();
        let Some(space) = catalog.space(namespace) else { return keys };
        let (time, mut absent) = (catalog.tick(), Vec::new());
        for keys in keys.chunks(KEYS_UNDER_ONE_LOCK) {
            absent.extend(keys.iter().filter(|key| !catalog.touch(space, key, time)));
            parking_lot::MutexGuard::bump(&mut catalog);
        }
        absent
    }

    fn clear(&mut self, is_chosen: &Choice) -> io::Result<u64> {
        let catalog = self.shared.catalog.lock();
        let chosen = catalog.shelves().filter(|(_, shelf)| is_chosen(&shelf.header.namespace));
        let chosen: Vec<_> = chosen.map(|(id, _)| id).collect();
        drop(catalog);
        chosen.into_iter().map(|shelf| self.remove_shelf(shelf)).sum()
    }

    fn save_index(&self) -> io::Result<()> {
        loop {
            let pages = self.shared.catalog.lock().take_stale_pages(PAGES_UNDER_ONE_LOCK);
            if pages.is_empty() {
                return Ok(());
            }
            (pages.iter())
                .try_for_each(|page| page.shelf.index.write_all_at(&page.bytes, page.offset))
                .inspect_err(|_| self.shared.catalog.lock().keep_stale(&pages))?;
        }
    }
}
