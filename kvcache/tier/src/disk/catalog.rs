//! What each slot on the disk holds, and which to overwrite next. It does no I/O.
//!
//! Each namespace has a partition of the slots, and reuses its least recently used one. A block
//! never counts as more recent than its parent, and among equals the deepest is evicted first. So
//! the end of a prompt is evicted before its start.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashTable};
use kvcache_core::tables::{TABLES, table_of};
use kvcache_core::{Key, Listing, Namespace, NamespaceUsage};
use slab::Slab;

use super::format::{ENTRY_BYTES, Entry, PAGE_BYTES, slot_bytes};
use super::segment::SegmentFile;
use crate::tier::Change;

const ENTRIES_IN_A_PAGE: usize = PAGE_BYTES / ENTRY_BYTES;

pub type PartitionId = usize;
pub type SegmentId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    segment: SegmentId,
    number: u32,
}

/// A block that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub slot: Slot,
    pub checksum: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    Writing,
    Stored,
}

/// The block of the lowest rank is evicted first.
type Rank = (u64, Reverse<u32>);

fn rank(entry: &Entry) -> Rank {
    (entry.last_use, Reverse(entry.depth))
}

#[derive(Debug)]
struct SegmentState {
    segment: Arc<SegmentFile>,
    partition: PartitionId,
    slots: Vec<(State, Entry)>,
    last_use_sum: u128,
    stored_blocks: u32,
}

#[derive(Debug)]
struct Partition {
    namespace: Namespace,
    stored: BTreeSet<(Rank, Slot)>,
    free: BTreeSet<Slot>,
}

/// The new contents of one page of an index file.
pub struct Page {
    pub segment: Arc<SegmentFile>,
    pub offset: u64,
    pub bytes: Vec<u8>,
    place: (SegmentId, usize),
}

#[derive(Debug, Default)]
pub struct Catalog {
    segments: Slab<SegmentState>,
    partitions: Slab<Partition>,
    tables: Vec<HashTable<Slot>>,
    hasher: DefaultHashBuilder,
    clock: u64,
    dirty_pages: BTreeSet<(SegmentId, usize)>,
    /// The size of all files.
    pub allocated_bytes: u64,
    pub evicted_blocks: u64,
    /// The blocks gained and lost that the daemon has yet to take.
    changes: VecDeque<Change>,
}

impl Catalog {
    pub fn new() -> Self {
        Self { tables: vec![HashTable::new(); TABLES], ..Self::default() }
    }

    pub fn partition(&self, namespace: &Namespace) -> Option<PartitionId> {
        let is_same = |own: &Namespace| {
            (own.digest, &own.shard_bytes) == (namespace.digest, &namespace.shard_bytes)
        };
        self.partitions
            .iter()
            .find(|(_, partition)| is_same(&partition.namespace))
            .map(|(id, _)| id)
    }

    pub fn namespaces(&self) -> Vec<NamespaceUsage> {
        let usage = |partition: &Partition| NamespaceUsage {
            namespace: partition.namespace.clone(),
            blocks: partition.stored.len() as u64,
        };
        self.partitions.iter().map(|(_, partition)| usage(partition)).collect()
    }

    /// Lists the stored blocks, and starts the changes afresh from there.
    pub fn start_listing(&mut self) -> Listing {
        self.changes = VecDeque::new();
        let blocks = self.partitions.iter().map(|(_, partition)| partition.stored.len()).sum();
        let mut listing = Listing::with_capacity(blocks);
        for (_, SegmentState { segment, slots, .. }) in &self.segments {
            for (_, entry) in slots.iter().filter(|(state, _)| *state == State::Stored) {
                listing.insert(segment.header.namespace.fingerprint(&entry.key));
            }
        }
        listing
    }

    pub fn take_changes(&mut self, count: usize) -> Vec<Change> {
        let taken = self.changes.drain(..count.min(self.changes.len())).collect();
        if self.changes.is_empty() {
            self.changes.shrink_to(count);
        }
        taken
    }

    pub fn segments(&self) -> impl Iterator<Item = (SegmentId, &SegmentFile)> {
        self.segments.iter().map(|(id, contents)| (id as SegmentId, &*contents.segment))
    }

    /// Slots past the end of `entries` are free.
    pub fn add_segment(
        &mut self,
        segment: SegmentFile,
        entries: Vec<Option<Entry>>,
    ) -> PartitionId {
        let (namespace, count) = (segment.header.namespace.clone(), segment.header.slots);
        let partition = self.partition(&namespace).unwrap_or_else(|| {
            self.partitions.insert(Partition {
                namespace,
                stored: BTreeSet::new(),
                free: BTreeSet::new(),
            })
        });
        self.allocated_bytes += segment.header.footprint();
        let slots = vec![(State::Free, Entry::default()); count as usize];
        let id = self.segments.insert(SegmentState {
            segment: segment.into(),
            partition,
            slots,
            last_use_sum: 0,
            stored_blocks: 0,
        });
        for number in 0..count {
            let slot = Slot { segment: id as SegmentId, number };
            match entries.get(number as usize).copied().flatten() {
                Some(entry) if self.find(partition, &entry.key).is_none() => {
                    self.clock = self.clock.max(entry.last_use.min(u64::MAX / 2));
                    self.list(slot, entry);
                    self.rank_as_stored(slot);
                }
                _ => drop(self.partitions[partition].free.insert(slot)),
            }
        }
        partition
    }

    pub fn slot_count(&self, id: SegmentId) -> u32 {
        self.contents(id).segment.header.slots
    }

    /// Empties these slots of a segment for good, and returns how many blocks they had.
    pub fn retire_slots(&mut self, id: SegmentId, numbers: Range<u32>) -> u64 {
        let (partition, mut blocks) = (self.contents(id).partition, 0);
        for slot in numbers.map(|number| Slot { segment: id, number }) {
            blocks += u64::from(self.at(slot).0 == State::Stored);
            self.empty(slot);
            self.partitions[partition].free.remove(&slot);
        }
        blocks
    }

    /// All its slots must have been retired. Returns the number in the segment's file names.
    pub fn remove_segment(&mut self, id: SegmentId) -> u64 {
        let partition = self.contents(id).partition;
        let segment = self.segments.remove(id as usize).segment;
        self.allocated_bytes -= segment.header.footprint();
        self.dirty_pages.retain(|&(segment, _)| segment != id);
        if !self.segments.iter().any(|(_, other)| other.partition == partition) {
            self.partitions.remove(partition);
        }
        segment.number
    }

    /// The segment outside `partition` whose blocks are the least recently used on average, but
    /// only if they are older than the block that `partition` would otherwise evict.
    pub fn least_recent_segment(&self, partition: Option<PartitionId>) -> Option<SegmentId> {
        let oldest = partition.and_then(|partition| self.partitions[partition].stored.first());
        let limit = oldest.map_or(u128::MAX, |((last_use, _), _)| u128::from(*last_use));
        let is_idle =
            |own: &SegmentState| own.slots.iter().all(|(state, _)| *state != State::Writing);
        let others = self.segments.iter().filter(|(_, own)| Some(own.partition) != partition);
        // Free slots do not count, or two namespaces would keep taking each other's newest segment.
        let mean = |own: &SegmentState| own.last_use_sum / u128::from(own.stored_blocks.max(1));
        let (id, least_recent) = others.min_by_key(|(_, own)| mean(own))?;
        (mean(least_recent) < limit && is_idle(least_recent)).then_some(id as SegmentId)
    }

    pub fn has_free_slot(&self, partition: PartitionId) -> bool {
        !self.partitions[partition].free.is_empty()
    }

    /// Whether the block is stored, or is being written.
    pub fn knows(&self, partition: PartitionId, key: &Key) -> bool {
        self.find(partition, key).is_some()
    }

    pub fn lookup(&self, namespace: &Namespace, key: &Key) -> Option<Stored> {
        self.stored(self.partition(namespace)?, key)
    }

    fn stored(&self, partition: PartitionId, key: &Key) -> Option<Stored> {
        let slot = self.find(partition, key)?;
        let (state, entry) = self.at(slot);
        (*state == State::Stored).then_some(Stored { slot, checksum: entry.checksum })
    }

    /// The slot's segment, and its offset in that segment's data file.
    pub fn position(&self, slot: Slot) -> (Arc<SegmentFile>, u64) {
        let segment = Arc::clone(&self.contents(slot.segment).segment);
        let offset = u64::from(slot.number) * slot_bytes(&segment.header.namespace);
        (segment, offset)
    }

    /// Reserves a slot for a new block, unless its parent is missing or it would be evicted next.
    pub fn claim(
        &mut self,
        partition: PartitionId,
        key: &Key,
        parent: Option<&Key>,
    ) -> Option<Slot> {
        let (last_use, depth) = match parent {
            Some(parent) => {
                let (_, parent) = self.at(self.find(partition, parent)?);
                (parent.last_use, parent.depth.saturating_add(1))
            }
            None => (self.tick(), 0),
        };
        let entry = Entry { key: *key, checksum: 0, last_use, depth };
        if !self.has_free_slot(partition) {
            let &(_, victim) =
                self.partitions[partition].stored.first().filter(|v| v.0 <= rank(&entry))?;
            self.empty(victim);
            self.evicted_blocks += 1;
        }
        let slot = self.partitions[partition].free.pop_first()?;
        self.list(slot, entry);
        Some(slot)
    }

    /// Makes a slot from [`Self::claim`] readable, once its data is on the disk.
    pub fn publish(&mut self, slot: Slot, checksum: u64) {
        self.at_mut(slot).1.checksum = checksum;
        self.rank_as_stored(slot);
        self.note_change(slot, true);
    }

    pub fn empty(&mut self, slot: Slot) {
        let (state, entry) = *self.at(slot);
        if state == State::Stored {
            self.note_change(slot, false);
            self.unrank(slot);
        }
        let (table, hash) = self.locate(&entry.key);
        if let Ok(listed) = self.tables[table].find_entry(hash, |&other| other == slot) {
            listed.remove();
        }
        self.at_mut(slot).0 = State::Free;
        let partition = self.contents(slot.segment).partition;
        self.partitions[partition].free.insert(slot);
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Records a use at `time`. Returns whether the block is there.
    pub fn touch(&mut self, partition: PartitionId, key: &Key, time: u64) -> bool {
        let Some(Stored { slot, .. }) = self.stored(partition, key) else { return false };
        self.unrank(slot);
        self.at_mut(slot).1.last_use = time;
        self.rank_as_stored(slot);
        self.mark_dirty(slot);
        true
    }

    /// Returns up to `count` pages that must be written to bring the index files up to date.
    pub fn take_dirty_pages(&mut self, count: usize) -> Vec<Page> {
        let dirty: Vec<_> =
            std::iter::from_fn(|| self.dirty_pages.pop_first()).take(count).collect();
        let encode = |(id, page): (SegmentId, usize)| {
            let (contents, mut bytes) = (self.contents(id), vec![0; PAGE_BYTES]);
            let slots = &contents.slots[page * ENTRIES_IN_A_PAGE..];
            for ((state, entry), record) in slots.iter().zip(bytes.chunks_mut(ENTRY_BYTES)) {
                if *state == State::Stored {
                    entry.encode(record);
                }
            }
            let offset = ((page + 1) * PAGE_BYTES) as u64;
            Page { segment: Arc::clone(&contents.segment), offset, bytes, place: (id, page) }
        };
        dirty.into_iter().map(encode).collect()
    }

    /// Puts back pages that could not be written.
    pub fn keep_dirty(&mut self, pages: &[Page]) {
        self.dirty_pages.extend(pages.iter().map(|page| page.place));
    }

    fn find(&self, partition: PartitionId, key: &Key) -> Option<Slot> {
        let (table, hash) = self.locate(key);
        let is_it = |&slot: &Slot| {
            self.at(slot).1.key == *key && self.contents(slot.segment).partition == partition
        };
        self.tables[table].find(hash, is_it).copied()
    }

    fn list(&mut self, slot: Slot, entry: Entry) {
        *self.at_mut(slot) = (State::Writing, entry);
        let (table, hash) = self.locate(&entry.key);
        let key =
            |slot: &Slot| self.segments[slot.segment as usize].slots[slot.number as usize].1.key;
        self.tables[table].insert_unique(hash, slot, |slot| self.hasher.hash_one(key(slot)));
    }

    fn rank_as_stored(&mut self, slot: Slot) {
        let contents = &mut self.segments[slot.segment as usize];
        let (state, entry) = &mut contents.slots[slot.number as usize];
        *state = State::Stored;
        contents.last_use_sum += u128::from(entry.last_use);
        contents.stored_blocks += 1;
        self.partitions[contents.partition].stored.insert((rank(entry), slot));
    }

    fn unrank(&mut self, slot: Slot) {
        let contents = &mut self.segments[slot.segment as usize];
        let (_, entry) = &contents.slots[slot.number as usize];
        contents.last_use_sum -= u128::from(entry.last_use);
        contents.stored_blocks -= 1;
        self.partitions[contents.partition].stored.remove(&(rank(entry), slot));
    }

    fn note_change(&mut self, slot: Slot, is_present: bool) {
        let key = self.at(slot).1.key;
        let fingerprint = self.contents(slot.segment).segment.header.namespace.fingerprint(&key);
        self.changes.push_back(Change { key, fingerprint, is_present });
        self.mark_dirty(slot);
    }

    fn mark_dirty(&mut self, slot: Slot) {
        self.dirty_pages.insert((slot.segment, slot.number as usize / ENTRIES_IN_A_PAGE));
    }

    fn locate(&self, key: &Key) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        (table_of(hash), hash)
    }

    fn contents(&self, id: SegmentId) -> &SegmentState {
        &self.segments[id as usize]
    }

    fn at(&self, slot: Slot) -> &(State, Entry) {
        &self.contents(slot.segment).slots[slot.number as usize]
    }

    fn at_mut(&mut self, slot: Slot) -> &mut (State, Entry) {
        &mut self.segments[slot.segment as usize].slots[slot.number as usize]
    }
}
