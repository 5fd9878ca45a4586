//! Where each block is on the disk, and which to overwrite next. It does no I/O.
//!
//! Each namespace has a partition of the segments, with an area for each layout. A new block takes
//! the place of the least recently used ones in its area. A block never counts as more recent than
//! its parent, and among equals the deepest is evicted first. So the end of a prompt is evicted
//! before its start.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashTable};
use kvcache_core::tables::{TABLES, table_of};
use kvcache_core::{Extent, Holes, Key, Listing, Namespace, NamespaceUsage};
use slab::Slab;

use super::format::{ENTRY_BYTES, Entry, Header, Layout, PAGE_BYTES, pages_for};
use super::segment::SegmentFile;
use crate::tier::Change;

const ENTRIES_IN_A_PAGE: usize = PAGE_BYTES / ENTRY_BYTES;
/// A large block may need several small neighbours to be evicted. This limits the search for them,
/// which holds the catalog's lock.
const EVICTIONS_FOR_ONE_BLOCK_MAX: usize = 1024;

pub type PartitionId = usize;
pub type SegmentId = u32;

/// An entry of a segment's index.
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
    pub stored_bytes: u32,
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
    /// The latest use of any block that it has held.
    last_use_max: u64,
    stored_blocks: u32,
}

#[derive(Debug)]
struct Partition {
    namespace: Namespace,
    slots: Area,
    packed: Area,
}

/// The segments of one namespace that have the same layout.
#[derive(Debug, Default)]
struct Area {
    segments: usize,
    stored: BTreeSet<(Rank, Slot)>,
    /// In pages.
    free: Holes,
}

impl Partition {
    fn area(&self, layout: Layout) -> &Area {
        if layout == Layout::Slots { &self.slots } else { &self.packed }
    }

    fn area_mut(&mut self, layout: Layout) -> &mut Area {
        if layout == Layout::Slots { &mut self.slots } else { &mut self.packed }
    }

    fn blocks(&self) -> usize {
        self.slots.stored.len() + self.packed.stored.len()
    }
}

/// The pages that a block takes.
fn extent(segment: SegmentId, header: &Header, entry: &Entry) -> Extent {
    let len = header.layout.pages(&header.namespace, entry.stored_bytes);
    Extent { segment, offset: entry.first_page, len }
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
    /// The entries of all segments, with or without a block.
    pub entries: u64,
    /// How many entries the daemon has memory for. Small blocks can reach this before the capacity.
    pub entries_max: u64,
    /// The space that blocks take in the data files.
    pub used_bytes: u64,
    pub evicted_blocks: u64,
    /// The blocks gained and lost that the daemon has yet to take.
    changes: VecDeque<Change>,
}

impl Catalog {
    pub fn new() -> Self {
        Self { tables: vec![HashTable::new(); TABLES], ..Self::default() }
    }

    pub fn blocks(&self) -> usize {
        self.partitions.iter().map(|(_, partition)| partition.blocks()).sum()
    }

    /// How many more slots of this layout the daemon has memory for.
    pub fn slots_in_memory(&self, layout: Layout) -> u64 {
        self.entries_max.saturating_sub(self.entries) / u64::from(layout.entries_per_slot())
    }

    pub fn is_index_full(&self) -> bool {
        self.slots_in_memory(Layout::Packed) == 0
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
            blocks: partition.blocks() as u64,
        };
        self.partitions.iter().map(|(_, partition)| usage(partition)).collect()
    }

    /// Lists the stored blocks, and starts the changes afresh from there.
    pub fn start_listing(&mut self) -> Listing {
        self.forget_changes();
        let mut listing = Listing::with_capacity(self.blocks());
        for (_, SegmentState { segment, slots, .. }) in &self.segments {
            for (_, entry) in slots.iter().filter(|(state, _)| *state == State::Stored) {
                listing.insert(segment.header.namespace.fingerprint(&entry.key));
            }
        }
        listing
    }

    pub fn forget_changes(&mut self) {
        self.changes = VecDeque::new();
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
        let header = segment.header.clone();
        let partition = self.partition(&header.namespace).unwrap_or_else(|| {
            let (namespace, (slots, packed)) = (header.namespace.clone(), Default::default());
            self.partitions.insert(Partition { namespace, slots, packed })
        });
        self.allocated_bytes += header.footprint();
        self.entries += u64::from(header.entries());
        let slots = vec![(State::Free, Entry::default()); header.entries() as usize];
        let id = self.segments.insert(SegmentState {
            segment: segment.into(),
            partition,
            slots,
            last_use_sum: 0,
            last_use_max: 0,
            stored_blocks: 0,
        }) as SegmentId;
        self.area_of(id).segments += 1;
        let gap = |offset, end| Extent { segment: id, offset, len: end - offset };
        let mut free_from = 0;
        for (number, entry) in (0..).zip(entries) {
            let (slot, Some(entry)) = (Slot { segment: id, number }, entry) else { continue };
            // A loss of power can leave an old entry beside the one that replaced it.
            if entry.first_page < free_from || self.knows(partition, &entry.key) {
                self.mark_dirty(slot);
                continue;
            }
            self.area_of(id).free.insert(gap(free_from, entry.first_page));
            free_from = entry.first_page + extent(id, &header, &entry).len;
            self.clock = self.clock.max(entry.last_use.min(u64::MAX / 2));
            self.list(slot, entry);
            self.rank_as_stored(slot);
        }
        self.area_of(id).free.insert(gap(free_from, pages_for(header.data_bytes())));
        partition
    }

    pub fn slot_count(&self, id: SegmentId) -> u32 {
        self.contents(id).segment.header.entries()
    }

    /// Empties these slots of a segment, and returns how many blocks they had.
    pub fn empty_slots(&mut self, id: SegmentId, numbers: Range<u32>) -> u64 {
        let mut blocks = 0;
        for slot in numbers.map(|number| Slot { segment: id, number }) {
            blocks += u64::from(self.at(slot).0 == State::Stored);
            self.empty(slot);
        }
        blocks
    }

    /// All its slots must be empty. Returns the number in the segment's file names.
    pub fn remove_segment(&mut self, id: SegmentId) -> u64 {
        let area = self.area_of(id);
        area.free.remove_segment(id);
        area.segments -= 1;
        let SegmentState { segment, partition, .. } = self.segments.remove(id as usize);
        self.allocated_bytes -= segment.header.footprint();
        self.entries -= u64::from(segment.header.entries());
        self.dirty_pages.retain(|&(segment, _)| segment != id);
        if !self.segments.iter().any(|(_, other)| other.partition == partition) {
            self.partitions.remove(partition);
        }
        segment.number
    }

    /// The segment outside `area` whose blocks are the least recently used on average, but only if
    /// they are older than the block that `area` would otherwise evict.
    pub fn least_recent_segment(&self, area: Option<(PartitionId, Layout)>) -> Option<SegmentId> {
        let oldest = area.and_then(|(id, layout)| self.partitions[id].area(layout).stored.first());
        let limit = oldest.map_or(u128::MAX, |((last_use, _), _)| u128::from(*last_use));
        let is_idle =
            |own: &SegmentState| own.slots.iter().all(|(state, _)| *state != State::Writing);
        let others = (self.segments.iter())
            .filter(|(_, own)| Some((own.partition, own.segment.header.layout)) != area);
        // Free slots do not count, or two areas would keep taking each other's newest segment.
        let mean = |own: &SegmentState| own.last_use_sum / u128::from(own.stored_blocks.max(1));
        // Where a namespace only changes its layout, segments with no block in use go first.
        let is_same_namespace =
            |own: &SegmentState| area.is_some_and(|(id, _)| id == own.partition);
        let age = |own: &SegmentState| match is_same_namespace(own) {
            true => u128::from(own.last_use_max),
            false => mean(own),
        };
        let older = others.filter(|(_, own)| mean(own) < limit);
        let (id, least_recent) = older.min_by_key(|(_, own)| age(own))?;
        is_idle(least_recent).then_some(id as SegmentId)
    }

    pub fn has_segments(&self, partition: PartitionId, layout: Layout) -> bool {
        self.partitions[partition].area(layout).segments > 0
    }

    /// Whether a block of this stored size fits without an eviction.
    pub fn has_room(&self, partition: PartitionId, layout: Layout, stored_bytes: u32) -> bool {
        let partition = &self.partitions[partition];
        let pages = layout.pages(&partition.namespace, stored_bytes);
        partition.area(layout).free.best_fit(pages).is_some()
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
        (*state == State::Stored).then_some(Stored {
            slot,
            checksum: entry.checksum,
            stored_bytes: entry.stored_bytes,
        })
    }

    /// The slot's segment, and its offset in that segment's data file.
    pub fn position(&self, slot: Slot) -> (Arc<SegmentFile>, u64) {
        let segment = Arc::clone(&self.contents(slot.segment).segment);
        (segment, u64::from(self.at(slot).1.first_page) * PAGE_BYTES as u64)
    }

    /// Reserves space for a new block, unless its parent is missing or it would be evicted next.
    pub fn claim(
        &mut self,
        (partition, layout): (PartitionId, Layout),
        key: &Key,
        parent: Option<&Key>,
        stored_bytes: u32,
    ) -> Option<Slot> {
        let (last_use, depth) = match parent {
            Some(parent) => {
                let (_, parent) = self.at(self.find(partition, parent)?);
                (parent.last_use, parent.depth.saturating_add(1))
            }
            None => (self.tick(), 0),
        };
        let entry = Entry { key: *key, last_use, depth, stored_bytes, ..Entry::default() };
        for _ in 0..EVICTIONS_FOR_ONE_BLOCK_MAX {
            if self.has_room(partition, layout, stored_bytes) {
                break;
            }
            let oldest = self.partitions[partition].area(layout).stored.first();
            let &(_, victim) = oldest.filter(|victim| victim.0 <= rank(&entry))?;
            self.empty(victim);
            self.evicted_blocks += 1;
        }
        let own = &mut self.partitions[partition];
        let (pages, step) =
            (layout.pages(&own.namespace, stored_bytes), layout.pages_min(&own.namespace));
        let Extent { segment, offset, .. } = own.area_mut(layout).free.take(pages)?;
        let slot = Slot { segment, number: offset / step };
        self.list(slot, Entry { first_page: offset, ..entry });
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
        if state == State::Free {
            return;
        } else if state == State::Stored {
            self.note_change(slot, false);
            self.unrank(slot);
        }
        let (table, hash) = self.locate(&entry.key);
        if let Ok(listed) = self.tables[table].find_entry(hash, |&other| other == slot) {
            listed.remove();
        }
        self.at_mut(slot).0 = State::Free;
        let freed = extent(slot.segment, &self.contents(slot.segment).segment.header, &entry);
        self.area_of(slot.segment).free.insert(freed);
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
                    entry.encode(contents.segment.header.layout, record);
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
        contents.last_use_max = contents.last_use_max.max(entry.last_use);
        contents.stored_blocks += 1;
        let (rank, pages) =
            (rank(entry), extent(slot.segment, &contents.segment.header, entry).len);
        self.used_bytes += u64::from(pages) * PAGE_BYTES as u64;
        self.area_of(slot.segment).stored.insert((rank, slot));
    }

    fn unrank(&mut self, slot: Slot) {
        let contents = &mut self.segments[slot.segment as usize];
        let (_, entry) = &contents.slots[slot.number as usize];
        contents.last_use_sum -= u128::from(entry.last_use);
        contents.stored_blocks -= 1;
        let (rank, pages) =
            (rank(entry), extent(slot.segment, &contents.segment.header, entry).len);
        self.used_bytes -= u64::from(pages) * PAGE_BYTES as u64;
        self.area_of(slot.segment).stored.remove(&(rank, slot));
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

    fn area_of(&mut self, id: SegmentId) -> &mut Area {
        let contents = &self.segments[id as usize];
        self.partitions[contents.partition].area_mut(contents.segment.header.layout)
    }

    fn at(&self, slot: Slot) -> &(State, Entry) {
        &self.contents(slot.segment).slots[slot.number as usize]
    }

    fn at_mut(&mut self, slot: Slot) -> &mut (State, Entry) {
        &mut self.segments[slot.segment as usize].slots[slot.number as usize]
    }
}
