//! The thread that makes all changes to the directory. It does no I/O under the catalog's lock.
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

use super::catalog::{PartitionId, SegmentId, Slot};
use super::folder::Folder;
use super::format::{ENTRY_BYTES, Header, PAGE_BYTES, slot_bytes};
use super::io::{Queue, Transfer};
use super::segment::SegmentFile;
use super::shared::Shared;
use crate::support::checksum_seed;
use crate::tier::{Block, Selection, WriteResult};

/// Linux moves less than 2 GiB in one system call.
const BLOCK_BYTES_MAX: u64 = 1 << 30;
/// A full tier has about this many segments. Disk space moves between namespaces in that unit.
const SEGMENTS: u64 = 256;
const SEGMENT_BYTES_MIN: u64 = 4 << 20;
/// This limits how long adding a segment holds the catalog's lock.
const SEGMENT_SLOTS_MAX: u64 = 1 << 16;
const KEYS_UNDER_ONE_LOCK: usize = 256;
const PAGES_UNDER_ONE_LOCK: usize = 32;
const SAVE_USES_AFTER: Duration = Duration::from_secs(1);
/// After the file system has refused a segment, the tier reuses its own slots for this long.
const GROWTH_PAUSE: Duration = Duration::from_secs(1);
/// On a nearly full file system, a new segment may be up to this many times smaller.
const SEGMENT_CUT_MAX: u32 = 16;

pub enum Task {
    /// The reply is `None` if the disk failed.
    Write(Namespace, Vec<Block>, oneshot::Sender<Option<Vec<WriteResult>>>),
    /// The reply has the keys that are absent.
    Touch(Namespace, Vec<Key>, oneshot::Sender<Vec<Key>>),
    Remove(Selection, oneshot::Sender<io::Result<u64>>),
}

pub struct DiskWriter {
    shared: Arc<Shared>,
    folder: Folder,
    writes: Queue,
    /// When the file system last refused a segment.
    refused_at: Option<Instant>,
    /// Whether a segment was deleted to free disk space, and none has been created since.
    has_freed_a_segment: bool,
}

impl DiskWriter {
    pub fn new(shared: Arc<Shared>, folder: Folder, writes: Queue) -> Self {
        Self { shared, folder, writes, refused_at: None, has_freed_a_segment: false }
    }

    pub fn run(mut self, tasks: &Receiver<Task>) {
        loop {
            match tasks.recv_timeout(SAVE_USES_AFTER) {
                Ok(Task::Write(namespace, blocks, reply)) => {
                    let written = self.write(&namespace, blocks);
                    match &written {
                        Ok(results) if !results.contains(&WriteResult::Written) => {}
                        Ok(_) => self.shared.writes.note_success(),
                        Err(error) => self.shared.writes.trip(error),
                    }
                    let _ = reply.send(written.ok());
                }
                Ok(Task::Touch(namespace, keys, reply)) => {
                    let _ = reply.send(self.touch(&namespace, keys));
                }
                Ok(Task::Remove(selection, reply)) => drop(reply.send(self.remove(&selection))),
                Err(RecvTimeoutError::Timeout) => {
                    self.save_index().unwrap_or_else(|error| self.shared.writes.trip(&error));
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let _ = self.save_index();
    }

    /// Deletes segments if the directory was last used with a larger `--disk-size`.
    pub fn shrink_to_capacity(&mut self) -> io::Result<()> {
        while self.shared.catalog.lock().allocated_bytes > self.shared.capacity {
            let Some(segment) = self.shared.catalog.lock().least_recent_segment(None) else {
                break;
            };
            self.remove_segment(segment)?;
        }
        Ok(())
    }

    fn write(&mut self, namespace: &Namespace, blocks: Vec<Block>) -> io::Result<Vec<WriteResult>> {
        let (mut claimed, mut results) = (Vec::new(), Vec::new());
        for block in blocks {
            let slot = self.claim(namespace, &block);
            claimed.extend(slot.ok().map(|slot| (slot, block)));
            results.push(slot.err().unwrap_or(WriteResult::Written));
        }
        if let Err(error) = self.save_index() {
            claimed.iter().for_each(|(slot, _)| self.shared.catalog.lock().empty(*slot));
            return Err(error);
        }
        let (report, reports) = mpsc::channel();
        for (slot, Block { key, spans, .. }) in claimed {
            let ((segment, offset), report) =
                (self.shared.catalog.lock().position(slot), report.clone());
            let done = Box::new(move |checksum| drop(report.send((slot, checksum))));
            let seed = checksum_seed(&namespace.digest, &key);
            self.writes.submit(Transfer { segment, offset, spans, seed, done });
        }
        drop(report);
        // Wait for every write even after an error, since the caller then reuses the pool's memory.
        let written: Vec<_> = reports.into_iter().collect();
        let (mut failure, mut catalog) = (None, self.shared.catalog.lock());
        for (slot, checksum) in written {
            match checksum {
                Ok(checksum) => catalog.publish(slot, checksum),
                Err(error) => {
                    catalog.empty(slot);
                    failure = Some(error);
                }
            }
        }
        drop(catalog);
        self.save_index()?;
        failure.map_or(Ok(results), Err)
    }

    /// Reserves a slot for the block, or says why it will not be written.
    fn claim(&mut self, namespace: &Namespace, block: &Block) -> Result<Slot, WriteResult> {
        let catalog = self.shared.catalog.lock();
        let partition = catalog.partition(namespace);
        let knows = |key| partition.is_some_and(|partition| catalog.knows(partition, key));
        if knows(&block.key) {
            return Err(WriteResult::AlreadyThere);
        } else if !block.parent.as_ref().is_none_or(knows) {
            return Err(WriteResult::Declined);
        }
        let with_room = partition.filter(|&partition| catalog.has_free_slot(partition));
        drop(catalog);
        let partition = match with_room {
            Some(partition) => Some(partition),
            None => self.add_segment(namespace, partition).or(partition),
        };
        let claim = |id| self.shared.catalog.lock().claim(id, &block.key, block.parent.as_ref());
        partition.and_then(claim).ok_or(WriteResult::Declined)
    }

    /// Takes unused capacity, or else a segment of a namespace that was used less recently.
    fn add_segment(
        &mut self,
        namespace: &Namespace,
        partition: Option<PartitionId>,
    ) -> Option<PartitionId> {
        let capacity = self.shared.capacity;
        let each = slot_bytes(namespace) + ENTRY_BYTES as u64;
        let slots_in = |bytes: u64| bytes.saturating_sub(2 * PAGE_BYTES as u64) / each;
        let is_paused = self.refused_at.is_some_and(|at| at.elapsed() < GROWTH_PAUSE);
        if is_paused || slots_in(capacity) == 0 || namespace.block_bytes() > BLOCK_BYTES_MAX {
            return None;
        }
        let usual = (capacity / SEGMENTS).max(SEGMENT_BYTES_MIN).min(capacity / 4);
        loop {
            let allocated = self.shared.catalog.lock().allocated_bytes;
            let room = slots_in(capacity.saturating_sub(allocated));
            if room > 0 {
                let slots = slots_in(usual).clamp(1, SEGMENT_SLOTS_MAX).min(room) as u32;
                let error = match self.create_segment(namespace, slots) {
                    Ok(segment) => {
                        if !std::mem::take(&mut self.has_freed_a_segment)
                            && self.shared.reduced_capacity.lock().take().is_some()
                        {
                            tracing::info!("the disk tier can grow again");
                        }
                        self.refused_at = None;
                        return Some(self.shared.catalog.lock().add_segment(segment, Vec::new()));
                    }
                    Err(error) => error,
                };
                self.note_refusal(allocated, &error);
                // Deleting a segment helps only on a full file system. Try it once, since
                // another program may take the freed space.
                let is_full = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
                if self.has_freed_a_segment || !is_full.contains(&error.kind()) {
                    return None;
                }
            }
            let oldest = self.shared.catalog.lock().least_recent_segment(partition)?;
            self.has_freed_a_segment |= room > 0;
            let removed = self.remove_segment(oldest);
            let blocks = removed.inspect_err(|error| self.shared.writes.trip(error)).ok()?;
            self.shared.catalog.lock().evicted_blocks += blocks;
        }
    }

    /// Creates a smaller segment if the file system has no room for `slots`.
    fn create_segment(&mut self, namespace: &Namespace, slots: u32) -> io::Result<SegmentFile> {
        let mut tried = slots;
        loop {
            match self.folder.create_segment(Header { namespace: namespace.clone(), slots: tried })
            {
                Err(_) if tried / 2 >= slots.div_ceil(SEGMENT_CUT_MAX) => tried /= 2,
                result => return result,
            }
        }
    }

    fn note_refusal(&mut self, allocated: u64, error: &io::Error) {
        self.refused_at = Some(Instant::now());
        if self.shared.reduced_capacity.lock().replace(allocated).is_none() {
            let size = ByteSize(allocated);
            tracing::warn!("the disk tier keeps to {size} until it can grow again: {error}");
        }
    }

    fn remove_segment(&mut self, segment: SegmentId) -> io::Result<u64> {
        let mut catalog = self.shared.catalog.lock();
        let (count, mut blocks) = (catalog.slot_count(segment), 0);
        for first in (0..count).step_by(KEYS_UNDER_ONE_LOCK) {
            blocks +=
                catalog.retire_slots(segment, first..count.min(first + KEYS_UNDER_ONE_LOCK as u32));
            parking_lot::MutexGuard::bump(&mut catalog);
        }
        let number = catalog.remove_segment(segment);
        drop(catalog);
        self.folder.remove_segment(number).map(|()| blocks)
    }

    fn touch(&self, namespace: &Namespace, keys: Vec<Key>) -> Vec<Key> {
        let mut catalog = self.shared.catalog.lock();
        let Some(partition) = catalog.partition(namespace) else { return keys };
        let (time, mut absent) = (catalog.tick(), Vec::new());
        for keys in keys.chunks(KEYS_UNDER_ONE_LOCK) {
            absent.extend(keys.iter().filter(|key| !catalog.touch(partition, key, time)));
            parking_lot::MutexGuard::bump(&mut catalog);
        }
        absent
    }

    fn remove(&mut self, selection: &Selection) -> io::Result<u64> {
        let catalog = self.shared.catalog.lock();
        let chosen =
            catalog.segments().filter(|(_, segment)| selection.includes(&segment.header.namespace));
        let chosen: Vec<_> = chosen.map(|(id, _)| id).collect();
        drop(catalog);
        chosen.into_iter().map(|segment| self.remove_segment(segment)).sum()
    }

    fn save_index(&self) -> io::Result<()> {
        loop {
            let pages = self.shared.catalog.lock().take_dirty_pages(PAGES_UNDER_ONE_LOCK);
            if pages.is_empty() {
                return Ok(());
            }
            (pages.iter())
                .try_for_each(|page| page.segment.index.write_all_at(&page.bytes, page.offset))
                .inspect_err(|_| self.shared.catalog.lock().keep_dirty(&pages))?;
        }
    }
}
