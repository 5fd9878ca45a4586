//! The thread that changes the directory. It holds the catalog's lock only to decide.
//!
//! A slot's old entry is erased before its data is overwritten, and its new one is written after
//! the data. So wherever the process dies, each entry describes its slot.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use kvcache_core::{Key, Namespace};
use tokio::sync::oneshot;

use super::catalog::{ShelfId, Slot, SpaceId};
use super::folder::Folder;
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

pub type Choice = Box<dyn Fn(&Namespace) -> bool + Send>;

pub enum Task {
    /// Answers with the number of blocks written.
    Write(Arc<Namespace>, Vec<Block>, oneshot::Sender<usize>),
    /// Answers with the keys that are absent.
    Refresh(Arc<Namespace>, Vec<Key>, oneshot::Sender<Vec<Key>>),
    Clear(Choice, oneshot::Sender<Option<u64>>),
}

pub struct Keeper {
    pub shared: Arc<Shared>,
    pub folder: Folder,
    pub writes: Queue,
}

impl Keeper {
    pub fn run(mut self, tasks: &Receiver<Task>) {
        loop {
            let result = match tasks.recv_timeout(SAVE_USES_AFTER) {
                // Clearing is how an operator wins back the space of a tier that is off.
                Ok(Task::Clear(is_chosen, reply)) => {
                    let cleared =
                        self.clear(&is_chosen).inspect_err(|error| self.shared.turn_off(error));
                    let _ = reply.send(cleared.ok());
                    Ok(())
                }
                Err(RecvTimeoutError::Disconnected) => break,
                _ if self.shared.failure.get().is_some() => Ok(()),
                Ok(Task::Write(namespace, blocks, reply)) => {
                    self.write(&namespace, blocks).map(|count| _ = reply.send(count))
                }
                Ok(Task::Refresh(namespace, keys, reply)) => {
                    let _ = reply.send(self.refresh(&namespace, keys));
                    Ok(())
                }
                Err(RecvTimeoutError::Timeout) => self.save_index(),
            };
            result.unwrap_or_else(|error| self.shared.turn_off(&error));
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
            claimed.extend(self.claim(namespace, &block)?.map(|slot| (slot, block)));
        }
        self.save_index()?;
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
        let count = written.len();
        let mut catalog = self.shared.catalog.lock();
        for (slot, checksum) in written {
            catalog.publish(slot, checksum?);
        }
        drop(catalog);
        self.save_index().map(|()| count)
    }

    fn claim(&mut self, namespace: &Namespace, block: &Block) -> io::Result<Option<Slot>> {
        let catalog = self.shared.catalog.lock();
        let space = catalog.space(namespace);
        let knows = |key| space.is_some_and(|space| catalog.knows(space, key));
        if knows(&block.key) || !block.parent.as_ref().is_none_or(knows) {
            return Ok(None);
        }
        let with_room = space.filter(|&space| catalog.has_free_slot(space));
        drop(catalog);
        let space = match with_room {
            Some(space) => Some(space),
            None => self.add_shelf(namespace, space)?.or(space),
        };
        let mut catalog = self.shared.catalog.lock();
        Ok(space.and_then(|space| catalog.claim(space, &block.key, block.parent.as_ref())))
    }

    /// From space that is left, or from a namespace whose blocks are staler than this one's.
    fn add_shelf(
        &mut self,
        namespace: &Namespace,
        space: Option<SpaceId>,
    ) -> io::Result<Option<SpaceId>> {
        let capacity = self.shared.capacity;
        let each = slot_bytes(namespace) + ENTRY_BYTES as u64;
        let slots_in = |bytes: u64| bytes.saturating_sub(2 * PAGE_BYTES as u64) / each;
        if slots_in(capacity) == 0 || namespace.block_bytes() > BLOCK_BYTES_MAX {
            return Ok(None);
        }
        let usual = (capacity / SHELVES).max(SHELF_BYTES_MIN).min(capacity / 4);
        loop {
            let catalog = self.shared.catalog.lock();
            let room = slots_in(capacity.saturating_sub(catalog.allocated_bytes));
            let stale = (room == 0).then(|| catalog.staler_shelf(space)).flatten();
            drop(catalog);
            if room > 0 {
                let slots = slots_in(usual).clamp(1, SHELF_SLOTS_MAX).min(room) as u32;
                let shelf =
                    self.folder.create_shelf(Header { namespace: namespace.clone(), slots })?;
                return Ok(Some(self.shared.catalog.lock().add_shelf(shelf, Vec::new())));
            }
            let Some(stale) = stale else { return Ok(None) };
            let blocks = self.remove_shelf(stale)?;
            self.shared.catalog.lock().evicted_blocks += blocks;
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
            pages
                .iter()
                .try_for_each(|page| page.shelf.index.write_all_at(&page.bytes, page.offset))?;
        }
    }
}
