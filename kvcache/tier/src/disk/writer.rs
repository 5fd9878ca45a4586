//! The thread that makes all changes to the directory. It does no I/O under the catalog's lock.
//!
//! An evicted block's entry is erased before its data is overwritten, and a new block's entry is
//! written after its data. So wherever the process dies, each entry describes its data.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use kvcache_core::{ByteSize, Key, Namespace};
use kvcache_transfer::spans;
use tokio::sync::oneshot;

use super::buffers::{BUFFERED_BYTES_MAX, Buffers};
use super::catalog::{PartitionId, SegmentId, Slot};
use super::folder::Folder;
use super::format::{ENTRY_BYTES, Header, Layout, PAGE_BYTES, slot_bytes};
use super::index_memory::IndexMemory;
use super::io::{Queue, Transfer, is_aligned};
use super::prepare::{Prepared, prepare};
use super::segment::SegmentFile;
use super::shared::Shared;
use crate::support::checksum_seed;
use crate::tier::{Block, Selection, WriteResult};

/// Linux moves less than 2 GiB in one system call.
const BLOCK_BYTES_MAX: u64 = 1 << 30;
/// A full tier has about this many segments. Disk space moves between namespaces in that unit.
const SEGMENTS: u64 = 256;
const SEGMENT_BYTES_MIN: u64 = 4 << 20;
/// This keeps the numbers of a segment's pages within 32 bits.
const SEGMENT_BYTES_MAX: u64 = 4 << 40;
/// This limits how long adding a segment holds the catalog's lock.
const SEGMENT_SLOTS_MAX: u64 = 1 << 16;
/// Where memory limits the tier, it still has enough segments to share between namespaces.
const INDEX_PARTS_MIN: u64 = 64;
/// The end of a packed segment is too short for another block. This keeps that waste near 1%.
const PACKED_SLOTS_MIN: u64 = 32;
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
    buffers: Buffers,
    /// When the file system last refused a segment.
    refused_at: Option<Instant>,
    /// Whether a segment was deleted to free disk space, and none has been created since.
    has_freed_a_segment: bool,
    has_warned_of_memory: bool,
}

impl DiskWriter {
    pub fn new(shared: Arc<Shared>, folder: Folder, writes: Queue) -> io::Result<Self> {
        let buffers = Buffers::new()?;
        let (refused_at, has_freed_a_segment, has_warned_of_memory) = Default::default();
        Ok(Self {
            shared,
            folder,
            writes,
            buffers,
            refused_at,
            has_freed_a_segment,
            has_warned_of_memory,
        })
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

    /// Reads these segments, and deletes some if the directory was last used with a larger
    /// `--disk-size`. It deletes as it goes, since the index of all of them may not fit in memory.
    ///
    /// Returns false if the index of those that the tier has room for does not fit either.
    pub fn load(&mut self, numbers: &[u64], memory: IndexMemory) -> io::Result<bool> {
        for &number in numbers {
            let Some((segment, entries)) = self.folder.read_segment(number)? else { continue };
            self.shared.catalog.lock().add_segment(segment, entries);
            while let Some(segment) = self.excess_segment() {
                self.remove_segment(segment)?;
                self.shared.catalog.lock().forget_changes();
            }
            if !memory.fits(self.shared.catalog.lock().blocks()) {
                return Ok(false);
            }
        }
        let mut catalog = self.shared.catalog.lock();
        catalog.entries_max = memory.entries_max().max(catalog.entries);
        drop(catalog);
        self.warn_if_index_is_full();
        Ok(true)
    }

    fn excess_segment(&self) -> Option<SegmentId> {
        let catalog = self.shared.catalog.lock();
        let is_over = catalog.allocated_bytes > self.shared.capacity;
        is_over.then(|| catalog.least_recent_segment(None)).flatten()
    }

    fn warn_if_index_is_full(&mut self) {
        let (shared, catalog) = (&self.shared, self.shared.catalog.lock());
        let is_limited = catalog.is_index_full() && catalog.allocated_bytes < shared.capacity;
        if is_limited && !std::mem::replace(&mut self.has_warned_of_memory, true) {
            let (size, wanted) = (ByteSize(catalog.allocated_bytes), ByteSize(shared.capacity));
            tracing::warn!(
                "the disk tier keeps to about {size} of {wanted}, since the index of more blocks \
                 would not fit in memory: raise the daemon's memory limit, or lower --dram"
            );
        }
    }

    /// Writes the blocks in groups, if their buffers would otherwise take too much memory.
    fn write(&mut self, namespace: &Namespace, blocks: Vec<Block>) -> io::Result<Vec<WriteResult>> {
        let slot_bytes = slot_bytes(namespace) as usize;
        let may_compress = slot_bytes > PAGE_BYTES && self.shared.compressor.is_active(slot_bytes);
        let needs_buffers = may_compress
            || (self.folder.is_direct && !blocks.iter().all(|block| is_aligned(&block.spans)));
        let at_once = if needs_buffers { BUFFERED_BYTES_MAX / slot_bytes } else { blocks.len() };
        let mut results = Vec::with_capacity(blocks.len());
        for group in blocks.chunks(at_once.max(1)) {
            let is_new =
                |block: &Block| self.shared.catalog.lock().lookup(namespace, &block.key).is_none();
            let compressor = may_compress.then_some(&self.shared.compressor);
            let prepared = prepare(group, compressor, &self.buffers, is_new);
            results.extend(self.write_group(namespace, prepared)?);
        }
        Ok(results)
    }

    fn write_group(
        &mut self,
        namespace: &Namespace,
        blocks: Vec<Prepared<'_>>,
    ) -> io::Result<Vec<WriteResult>> {
        let (mut claimed, mut results) = (Vec::new(), Vec::new());
        for mut block in blocks {
            let slot = self.claim(namespace, &mut block);
            claimed.extend(slot.ok().map(|slot| (slot, block)));
            results.push(slot.err().unwrap_or(WriteResult::Written));
        }
        if let Err(error) = self.save_index() {
            claimed.iter().for_each(|(slot, _)| self.shared.catalog.lock().empty(*slot));
            return Err(error);
        }
        let (report, reports) = mpsc::channel();
        for (slot, prepared) in claimed {
            let ((segment, offset), report) =
                (self.shared.catalog.lock().position(slot), report.clone());
            let (len, block) = (prepared.stored_bytes() as usize, prepared.block.spans.clone());
            let seed = checksum_seed(&namespace.digest, &prepared.block.key);
            let buffer = match prepared.into_buffer(segment.is_direct, &self.buffers) {
                Ok(buffer) => buffer,
                Err(error) => {
                    let _ = report.send((slot, Err(error)));
                    continue;
                }
            };
            let spans = buffer.as_ref().map_or_else(|| block.clone(), |own| vec![own.pages()]);
            let timing = self.shared.compressor.begin_write();
            let done = Box::new(move |moved: io::Result<()>| {
                let checksum = moved.map(|()| {
                    timing.end(len);
                    spans::checksum(&block, seed)
                });
                drop((block, buffer));
                let _ = report.send((slot, checksum));
            });
            self.writes.submit(Transfer { segment, offset, spans, done });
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

    /// Reserves space for the block, or says why it will not be written.
    fn claim(&mut self, namespace: &Namespace, new: &mut Prepared) -> Result<Slot, WriteResult> {
        let Block { key, parent, .. } = new.block;
        let catalog = self.shared.catalog.lock();
        let partition = catalog.partition(namespace);
        let knows = |key| partition.is_some_and(|partition| catalog.knows(partition, key));
        if knows(key) {
            return Err(WriteResult::AlreadyThere);
        } else if !parent.as_ref().is_none_or(knows) {
            return Err(WriteResult::Declined);
        }
        // A few raw blocks among compressed ones are not worth a segment of their own.
        let is_all_packed = partition.is_some_and(|id| !catalog.has_segments(id, Layout::Slots));
        let is_packed = new.compressed.is_some() || is_all_packed;
        let wanted = if is_packed { Layout::Packed } else { Layout::Slots };
        let has_room = partition.is_some_and(|id| catalog.has_room(id, wanted, new.stored_bytes()));
        drop(catalog);
        if !has_room {
            self.add_segment(namespace, wanted);
        }
        let mut catalog = self.shared.catalog.lock();
        let partition = catalog.partition(namespace).ok_or(WriteResult::Declined)?;
        // Free space of the other layout is used before anything is evicted.
        let fits = |layout| catalog.has_room(partition, layout, new.stored_bytes());
        let must_switch = !catalog.has_segments(partition, wanted);
        let is_switched = must_switch || (!fits(wanted) && fits(wanted.other()));
        let layout = if is_switched { wanted.other() } else { wanted };
        if layout == Layout::Slots {
            new.compressed = None;
        }
        let slot = catalog.claim((partition, layout), key, parent.as_ref(), new.stored_bytes());
        slot.ok_or(WriteResult::Declined)
    }

    /// Takes unused capacity, or else a segment of another area that was used less recently.
    fn add_segment(&mut self, namespace: &Namespace, layout: Layout) -> Option<PartitionId> {
        let capacity = self.shared.capacity;
        let entries_bytes = ENTRY_BYTES as u64 * u64::from(layout.entries_per_slot());
        let each = slot_bytes(namespace) + entries_bytes;
        let slots_in = |bytes: u64| bytes.saturating_sub(2 * PAGE_BYTES as u64) / each;
        let is_paused = self.refused_at.is_some_and(|at| at.elapsed() < GROWTH_PAUSE);
        if is_paused || slots_in(capacity) == 0 || namespace.block_bytes() > BLOCK_BYTES_MAX {
            return None;
        }
        let least = if layout == Layout::Packed { PACKED_SLOTS_MIN * each } else { 0 };
        let usual = (capacity / SEGMENTS).clamp(SEGMENT_BYTES_MIN.max(least), SEGMENT_BYTES_MAX);
        let index_part = self.shared.catalog.lock().entries_max / INDEX_PARTS_MIN;
        let usual = slots_in(usual.min(capacity / 4)).min(index_part);
        loop {
            let allocated = self.shared.catalog.lock().allocated_bytes;
            let catalog = self.shared.catalog.lock();
            let room =
                slots_in(capacity.saturating_sub(allocated)).min(catalog.slots_in_memory(layout));
            let area = catalog.partition(namespace).zip(Some(layout));
            let oldest = catalog.least_recent_segment(area);
            drop(catalog);
            // A packed segment of only a few blocks would gain nothing, so it waits for more room.
            let can_create = room > 0 && (room >= slots_in(least).min(usual) || oldest.is_none());
            if can_create {
                let slots = usual.clamp(1, SEGMENT_SLOTS_MAX).min(room) as u32;
                let error = match self.create_segment(namespace, layout, slots) {
                    Ok(segment) => {
                        if !std::mem::take(&mut self.has_freed_a_segment)
                            && self.shared.reduced_capacity.lock().take().is_some()
                        {
                            tracing::info!("the disk tier can grow again");
                        }
                        self.refused_at = None;
                        let partition = self.shared.catalog.lock().add_segment(segment, Vec::new());
                        self.warn_if_index_is_full();
                        return Some(partition);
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
            let oldest = oldest?;
            self.has_freed_a_segment |= can_create;
            let removed = self.remove_segment(oldest);
            let blocks = removed.inspect_err(|error| self.shared.writes.trip(error)).ok()?;
            self.shared.catalog.lock().evicted_blocks += blocks;
        }
    }

    /// Creates a smaller segment if the file system has no room for `slots`.
    fn create_segment(
        &mut self,
        namespace: &Namespace,
        layout: Layout,
        slots: u32,
    ) -> io::Result<SegmentFile> {
        let mut tried = slots;
        loop {
            let header = Header { namespace: namespace.clone(), layout, slots: tried };
            match self.folder.create_segment(header) {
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
                catalog.empty_slots(segment, first..count.min(first + KEYS_UNDER_ONE_LOCK as u32));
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
