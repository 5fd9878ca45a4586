//! What each slot on the disk holds, and which to overwrite next. It does no I/O.
//!
//! A namespace reuses its least recently used slot. A block is never fresher than its parent, and
//! of equals the deepest goes first, so tails go before heads.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashTable};
use kvcache_core::{Key, Namespace, NamespaceUsage};
use slab::Slab;

use super::folder::Shelf;
use super::format::{ENTRY_BYTES, Entry, PAGE_BYTES, slot_bytes};

const ENTRIES_IN_A_PAGE: usize = PAGE_BYTES / ENTRY_BYTES;
/// Growing a table stops lookups while it rehashes; many small ones keep that pause short.
const TABLES: usize = 256;

pub type SpaceId = usize;
pub type ShelfId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    shelf: ShelfId,
    number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    Writing,
    Stored,
}

/// The lowest goes first.
type Rank = (u64, Reverse<u32>);

fn rank(entry: &Entry) -> Rank {
    (entry.last_use, Reverse(entry.depth))
}

#[derive(Debug)]
struct Contents {
    shelf: Arc<Shelf>,
    space: SpaceId,
    slots: Vec<(State, Entry)>,
    /// The sum of its blocks' last uses.
    freshness: u128,
}

#[derive(Debug)]
struct Space {
    namespace: Namespace,
    stored: BTreeSet<(Rank, Slot)>,
    free: BTreeSet<Slot>,
}

/// Part of an index file, as it should now be.
pub struct Page {
    pub shelf: Arc<Shelf>,
    pub offset: u64,
    pub bytes: Vec<u8>,
    place: (ShelfId, usize),
}

#[derive(Debug, Default)]
pub struct Catalog {
    shelves: Slab<Contents>,
    spaces: Slab<Space>,
    tables: Vec<HashTable<Slot>>,
    hasher: DefaultHashBuilder,
    clock: u64,
    stale_pages: BTreeSet<(ShelfId, usize)>,
    /// The size of all files.
    pub allocated_bytes: u64,
    pub evicted_blocks: u64,
    /// Each block that came or went, once that has been asked for.
    pub changes: Option<Vec<(Key, bool)>>,
}

impl Catalog {
    pub fn new() -> Self {
        Self { tables: vec![HashTable::new(); TABLES], ..Self::default() }
    }

    pub fn space(&self, namespace: &Namespace) -> Option<SpaceId> {
        let is_same = |own: &Namespace| {
            (own.digest, &own.shard_bytes) == (namespace.digest, &namespace.shard_bytes)
        };
        self.spaces.iter().find(|(_, space)| is_same(&space.namespace)).map(|(id, _)| id)
    }

    pub fn namespaces(&self) -> Vec<NamespaceUsage> {
        let usage = |space: &Space| NamespaceUsage {
            namespace: space.namespace.clone(),
            blocks: space.stored.len() as u64,
        };
        self.spaces.iter().map(|(_, space)| usage(space)).collect()
    }

    pub fn shelves(&self) -> impl Iterator<Item = (ShelfId, &Shelf)> {
        self.shelves.iter().map(|(id, contents)| (id as ShelfId, &*contents.shelf))
    }

    /// `entries` may be fewer than its slots.
    pub fn add_shelf(&mut self, shelf: Shelf, entries: Vec<Option<Entry>>) -> SpaceId {
        let (namespace, count) = (shelf.header.namespace.clone(), shelf.header.slots);
        let space = self.space(&namespace).unwrap_or_else(|| {
            self.spaces.insert(Space { namespace, stored: BTreeSet::new(), free: BTreeSet::new() })
        });
        self.allocated_bytes += shelf.header.footprint();
        let slots = vec![(State::Free, Entry::default()); count as usize];
        let id = self.shelves.insert(Contents { shelf: shelf.into(), space, slots, freshness: 0 });
        for number in 0..count {
            let slot = Slot { shelf: id as ShelfId, number };
            match entries.get(number as usize).copied().flatten() {
                Some(entry) if self.find(space, &entry.key).is_none() => {
                    self.clock = self.clock.max(entry.last_use.min(u64::MAX / 2));
                    self.list(slot, entry);
                    self.rank_as_stored(slot);
                }
                _ => drop(self.spaces[space].free.insert(slot)),
            }
        }
        space
    }

    /// Returns its number, and how many blocks it had.
    pub fn remove_shelf(&mut self, id: ShelfId) -> (u64, u64) {
        let (space, count) = (self.contents(id).space, self.contents(id).shelf.header.slots);
        let mut blocks = 0;
        for slot in (0..count).map(|number| Slot { shelf: id, number }) {
            blocks += u64::from(self.at(slot).0 == State::Stored);
            self.empty(slot);
            self.spaces[space].free.remove(&slot);
        }
        let shelf = self.shelves.remove(id as usize).shelf;
        self.allocated_bytes -= shelf.header.footprint();
        self.stale_pages.retain(|&(shelf, _)| shelf != id);
        if !self.shelves.iter().any(|(_, other)| other.space == space) {
            self.spaces.remove(space);
        }
        (shelf.number, blocks)
    }

    /// The shelf, of another namespace than `space`, whose slots were used longest ago on average,
    /// if that was before the block that `space` would otherwise give up.
    pub fn staler_shelf(&self, space: Option<SpaceId>) -> Option<ShelfId> {
        let oldest = space.and_then(|space| self.spaces[space].stored.first());
        let limit = oldest.map_or(u128::MAX, |((last_use, _), _)| u128::from(*last_use));
        let is_idle = |own: &Contents| own.slots.iter().all(|(state, _)| *state != State::Writing);
        let others = self.shelves.iter().filter(|(_, own)| Some(own.space) != space);
        let mean = |own: &Contents| own.freshness / own.slots.len().max(1) as u128;
        let (id, stalest) = others.min_by_key(|(_, own)| mean(own))?;
        (mean(stalest) < limit && is_idle(stalest)).then_some(id as ShelfId)
    }

    pub fn has_free_slot(&self, space: SpaceId) -> bool {
        !self.spaces[space].free.is_empty()
    }

    /// Also if it is being written.
    pub fn knows(&self, space: SpaceId, key: &Key) -> bool {
        self.find(space, key).is_some()
    }

    /// The slot and checksum of a block that can be read.
    pub fn stored(&self, space: SpaceId, key: &Key) -> Option<(Slot, u64)> {
        let slot = self.find(space, key)?;
        let (state, entry) = self.at(slot);
        (*state == State::Stored).then_some((slot, entry.checksum))
    }

    /// The shelf, and the offset in its data file.
    pub fn place(&self, slot: Slot) -> (Arc<Shelf>, u64) {
        let shelf = Arc::clone(&self.contents(slot.shelf).shelf);
        let offset = u64::from(slot.number) * slot_bytes(&shelf.header.namespace);
        (shelf, offset)
    }

    /// A slot to write a new block into. `None` if it would be the next to go, or has no parent.
    pub fn claim(&mut self, space: SpaceId, key: &Key, parent: Option<&Key>) -> Option<Slot> {
        let (last_use, depth) = match parent {
            Some(parent) => {
                let (_, parent) = self.at(self.find(space, parent)?);
                (parent.last_use, parent.depth.saturating_add(1))
            }
            None => (self.tick(), 0),
        };
        let entry = Entry { key: *key, checksum: 0, last_use, depth };
        if !self.has_free_slot(space) {
            let &(_, victim) = self.spaces[space].stored.first().filter(|v| v.0 <= rank(&entry))?;
            self.empty(victim);
            self.evicted_blocks += 1;
        }
        let slot = self.spaces[space].free.pop_first()?;
        self.list(slot, entry);
        Some(slot)
    }

    /// For a slot from [`Self::claim`], once its data is on the disk.
    pub fn publish(&mut self, slot: Slot, checksum: u64) {
        self.at_mut(slot).1.checksum = checksum;
        self.rank_as_stored(slot);
        self.note(slot, true);
    }

    pub fn empty(&mut self, slot: Slot) {
        let (state, entry) = *self.at(slot);
        if state == State::Stored {
            self.note(slot, false);
            self.unrank(slot);
        }
        let (table, hash) = self.locate(&entry.key);
        if let Ok(listed) = self.tables[table].find_entry(hash, |&other| other == slot) {
            listed.remove();
        }
        self.at_mut(slot).0 = State::Free;
        let space = self.contents(slot.shelf).space;
        self.spaces[space].free.insert(slot);
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Records a use at `time`. Returns whether the block is there.
    pub fn touch(&mut self, space: SpaceId, key: &Key, time: u64) -> bool {
        let Some((slot, _)) = self.stored(space, key) else { return false };
        self.unrank(slot);
        self.at_mut(slot).1.last_use = time;
        self.rank_as_stored(slot);
        self.mark_stale(slot);
        true
    }

    /// At most `count` of those that differ from the index files.
    pub fn take_stale_pages(&mut self, count: usize) -> Vec<Page> {
        let stale: Vec<_> =
            std::iter::from_fn(|| self.stale_pages.pop_first()).take(count).collect();
        let encode = |(id, page): (ShelfId, usize)| {
            let (contents, mut bytes) = (self.contents(id), vec![0; PAGE_BYTES]);
            let slots = &contents.slots[page * ENTRIES_IN_A_PAGE..];
            for ((state, entry), record) in slots.iter().zip(bytes.chunks_mut(ENTRY_BYTES)) {
                if *state == State::Stored {
                    entry.encode(record);
                }
            }
            let offset = ((page + 1) * PAGE_BYTES) as u64;
            Page { shelf: Arc::clone(&contents.shelf), offset, bytes, place: (id, page) }
        };
        stale.into_iter().map(encode).collect()
    }

    /// For pages from [`Self::take_stale_pages`] that could not be written.
    pub fn keep_stale(&mut self, pages: &[Page]) {
        self.stale_pages.extend(pages.iter().map(|page| page.place));
    }

    fn find(&self, space: SpaceId, key: &Key) -> Option<Slot> {
        let (table, hash) = self.locate(key);
        let is_it =
            |&slot: &Slot| self.at(slot).1.key == *key && self.contents(slot.shelf).space == space;
        self.tables[table].find(hash, is_it).copied()
    }

    fn list(&mut self, slot: Slot, entry: Entry) {
        *self.at_mut(slot) = (State::Writing, entry);
        let (table, hash) = self.locate(&entry.key);
        let key = |slot: &Slot| self.shelves[slot.shelf as usize].slots[slot.number as usize].1.key;
        self.tables[table].insert_unique(hash, slot, |slot| self.hasher.hash_one(key(slot)));
    }

    fn rank_as_stored(&mut self, slot: Slot) {
        let contents = &mut self.shelves[slot.shelf as usize];
        let (state, entry) = &mut contents.slots[slot.number as usize];
        *state = State::Stored;
        contents.freshness += u128::from(entry.last_use);
        self.spaces[contents.space].stored.insert((rank(entry), slot));
    }

    fn unrank(&mut self, slot: Slot) {
        let contents = &mut self.shelves[slot.shelf as usize];
        let (_, entry) = &contents.slots[slot.number as usize];
        contents.freshness -= u128::from(entry.last_use);
        self.spaces[contents.space].stored.remove(&(rank(entry), slot));
    }

    fn note(&mut self, slot: Slot, is_stored: bool) {
        let key = self.at(slot).1.key;
        self.changes.iter_mut().for_each(|changes| changes.push((key, is_stored)));
        self.mark_stale(slot);
    }

    fn mark_stale(&mut self, slot: Slot) {
        self.stale_pages.insert((slot.shelf, slot.number as usize / ENTRIES_IN_A_PAGE));
    }

    fn locate(&self, key: &Key) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        // The table itself uses the lowest and the highest bits.
        ((hash >> 40) as usize % TABLES, hash)
    }

    fn contents(&self, id: ShelfId) -> &Contents {
        &self.shelves[id as usize]
    }

    fn at(&self, slot: Slot) -> &(State, Entry) {
        &self.contents(slot.shelf).slots[slot.number as usize]
    }

    fn at_mut(&mut self, slot: Slot) -> &mut (State, Entry) {
        &mut self.shelves[slot.shelf as usize].slots[slot.number as usize]
    }
}
