//! The bytes in an index file. Every later release must still read them.

use kvcache_core::{Key, Namespace};
use twox_hash::XxHash3_64;

/// The newest version that this release reads.
pub const VERSION: u32 = Layout::Packed as u32;
/// The size of a header, and the unit of space in a data file. It suits direct I/O on any disk.
pub const PAGE_BYTES: usize = 4096;
pub const ENTRY_BYTES: usize = 64;

const MAGIC: &[u8; 8] = b"KVCINDEX";
const SUM_BYTES: usize = size_of::<u64>();

/// How a segment's data file is divided. The number is the format's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Equal slots, for raw blocks.
    Slots = 1,
    /// Blocks of any length, compressed or raw, each starting on a page.
    Packed = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub namespace: Namespace,
    pub layout: Layout,
    /// How many raw blocks fit in the data file.
    pub slots: u32,
}

/// Describes one block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: Key,
    /// This covers the raw bytes.
    pub checksum: u64,
    /// A counter that is larger for a later use. It is never larger than the parent's.
    pub last_use: u64,
    /// The number of blocks before this one in its chain.
    pub depth: u32,
    pub first_page: u32,
    /// This is less than the block's size only if the block is compressed.
    pub stored_bytes: u32,
}

pub fn slot_bytes(namespace: &Namespace) -> u64 {
    namespace.block_bytes().next_multiple_of(PAGE_BYTES as u64)
}

impl Layout {
    pub fn other(self) -> Self {
        if self == Self::Slots { Self::Packed } else { Self::Slots }
    }

    pub fn entries_per_slot(self) -> u32 {
        if self == Self::Slots { 1 } else { 2 }
    }

    /// Every block takes at least this many pages, and the index has an entry for each run of that
    /// length. So a block's first page decides which entry describes it.
    pub fn pages_min(self, namespace: &Namespace) -> u32 {
        pages_for(namespace.block_bytes()).div_ceil(self.entries_per_slot())
    }

    /// The pages that a block of this stored size takes.
    pub fn pages(self, namespace: &Namespace, stored_bytes: u32) -> u32 {
        pages_for(stored_bytes.into()).max(self.pages_min(namespace))
    }

    /// A packed entry has more fields, and room for only half of its checksum.
    fn entry_sum_bytes(self) -> usize {
        if self == Self::Slots { SUM_BYTES } else { SUM_BYTES / 2 }
    }
}

pub fn pages_for(bytes: u64) -> u32 {
    bytes.div_ceil(PAGE_BYTES as u64) as u32
}

/// Fills `record` with `fields`, zeros, and the first `sum_bytes` of a checksum of both.
fn write_record(fields: &[&[u8]], record: &mut [u8], sum_bytes: usize) {
    let (body, sum) = record.split_at_mut(record.len() - sum_bytes);
    body.fill(0);
    let mut at = 0;
    for field in fields {
        body[at..at + field.len()].copy_from_slice(field);
        at += field.len();
    }
    sum.copy_from_slice(&XxHash3_64::oneshot(body).to_le_bytes()[..sum_bytes]);
}

/// The fields of a record whose checksum is right.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn of(record: &'a [u8], sum_bytes: usize) -> Option<Self> {
        let (body, sum) = record.split_at(record.len().checked_sub(sum_bytes)?);
        XxHash3_64::oneshot(body).to_le_bytes().starts_with(sum).then_some(Self(body))
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn word(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }
}

impl Header {
    pub fn data_bytes(&self) -> u64 {
        u64::from(self.slots) * slot_bytes(&self.namespace)
    }

    pub fn entries(&self) -> u32 {
        self.slots * self.layout.entries_per_slot()
    }

    pub fn index_bytes(&self) -> u64 {
        (PAGE_BYTES + self.entries() as usize * ENTRY_BYTES).next_multiple_of(PAGE_BYTES) as u64
    }

    /// What the pair of files takes on the disk.
    pub fn footprint(&self) -> u64 {
        self.data_bytes() + self.index_bytes()
    }

    pub fn encode(&self) -> Vec<u8> {
        let Namespace { digest, model, block_tokens, shard_bytes, .. } = &self.namespace;
        let model = model.to_string();
        let counts = [self.slots, *block_tokens, shard_bytes.len() as u32, model.len() as u32];
        let words = counts.iter().chain(shard_bytes).flat_map(|word| word.to_le_bytes());
        let (words, mut page) = (words.collect::<Vec<_>>(), vec![0; PAGE_BYTES]);
        let version = (self.layout as u32).to_le_bytes();
        write_record(&[MAGIC, &version, digest, &words, model.as_bytes()], &mut page, SUM_BYTES);
        page
    }

    /// The format version in an undamaged header, whichever release wrote it.
    pub fn version(page: &[u8]) -> Option<u32> {
        let mut fields = Fields::of(page, SUM_BYTES)?;
        (fields.take()? == *MAGIC).then(|| fields.word())?
    }

    pub fn decode(page: &[u8]) -> Option<Self> {
        let mut fields = Fields::of(page, SUM_BYTES)?;
        let start = (fields.take()?, fields.word()?);
        let is_named = |layout: &Layout| start == (*MAGIC, *layout as u32);
        let layout = [Layout::Slots, Layout::Packed].into_iter().find(is_named)?;
        let (digest, slots, block_tokens) = (fields.take()?, fields.word()?, fields.word()?);
        let (shards, model_bytes) = (fields.word()?, fields.word()? as usize);
        let shard_bytes = (0..shards).map(|_| fields.word()).collect::<Option<_>>()?;
        let model = str::from_utf8(fields.0.get(..model_bytes)?).ok()?.into();
        let namespace = Namespace { digest, model, block_tokens, shard_bytes, shard_nodes: vec![] };
        namespace.validate().ok()?;
        u32::try_from(namespace.block_bytes()).ok()?;
        pages_for(namespace.block_bytes()).checked_mul(slots)?.checked_mul(2)?;
        Some(Self { namespace, layout, slots })
    }
}

impl Entry {
    pub fn end_offset(&self) -> u64 {
        (u64::from(self.first_page) + u64::from(pages_for(self.stored_bytes.into())))
            * PAGE_BYTES as u64
    }

    pub fn encode(&self, layout: Layout, record: &mut [u8]) {
        let (checksum, last_use) = (self.checksum.to_le_bytes(), self.last_use.to_le_bytes());
        let words = [self.depth, self.first_page, self.stored_bytes].map(u32::to_le_bytes);
        let words = if layout == Layout::Slots { &words[0] } else { words.as_flattened() };
        write_record(&[&self.key, &checksum, &last_use, words], record, layout.entry_sum_bytes());
    }

    /// Returns `None` for an empty entry, and for a damaged one.
    pub fn decode(header: &Header, number: u32, record: &[u8]) -> Option<Self> {
        let Header { namespace, layout, .. } = header;
        let mut fields = Fields::of(record, layout.entry_sum_bytes())?;
        let (step, block_bytes) = (layout.pages_min(namespace), namespace.block_bytes() as u32);
        let is_packed = *layout == Layout::Packed;
        let entry = Self {
            key: fields.take()?,
            checksum: u64::from_le_bytes(fields.take()?),
            last_use: u64::from_le_bytes(fields.take()?),
            depth: fields.word()?,
            first_page: if is_packed { fields.word()? } else { number * step },
            stored_bytes: if is_packed { fields.word()? } else { block_bytes },
        };
        let pages = layout.pages(namespace, entry.stored_bytes);
        let is_in_place = entry.first_page / step == number
            && entry.first_page.checked_add(pages)? <= pages_for(header.data_bytes());
        (is_in_place && entry.stored_bytes <= block_bytes).then_some(entry)
    }
}
