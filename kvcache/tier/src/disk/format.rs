//! Version 1 of the bytes in an index file. Every later release must still read them.

use kvcache_core::{Key, Namespace};
use twox_hash::XxHash3_64;

pub const VERSION: u32 = 1;
/// The size of a header, and the step between slots. It suits direct I/O on any disk.
pub const PAGE_BYTES: usize = 4096;
pub const ENTRY_BYTES: usize = 64;

const MAGIC: &[u8; 8] = b"KVCINDEX";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub namespace: Namespace,
    pub slots: u32,
}

/// Describes the block in the slot of the same number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: Key,
    pub checksum: u64,
    /// A counter that is larger for a later use. It is never larger than the parent's.
    pub last_use: u64,
    /// The number of blocks before this one in its chain.
    pub depth: u32,
}

pub fn slot_bytes(namespace: &Namespace) -> u64 {
    namespace.block_bytes().next_multiple_of(PAGE_BYTES as u64)
}

/// Fills `record` with `fields`, zeros, and a checksum of both.
fn write_record(fields: &[&[u8]], record: &mut [u8]) {
    let (body, sum) = record.split_at_mut(record.len() - size_of::<u64>());
    body.fill(0);
    let mut at = 0;
    for field in fields {
        body[at..at + field.len()].copy_from_slice(field);
        at += field.len();
    }
    sum.copy_from_slice(&XxHash3_64::oneshot(body).to_le_bytes());
}

/// The fields of a record whose checksum is right.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn of(record: &'a [u8]) -> Option<Self> {
        let (body, sum) = record.split_last_chunk()?;
        (XxHash3_64::oneshot(body) == u64::from_le_bytes(*sum)).then_some(Self(body))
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

    pub fn index_bytes(&self) -> u64 {
        (PAGE_BYTES + self.slots as usize * ENTRY_BYTES).next_multiple_of(PAGE_BYTES) as u64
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
        write_record(&[MAGIC, &VERSION.to_le_bytes(), digest, &words, model.as_bytes()], &mut page);
        page
    }

    /// The format version in an undamaged header, whichever release wrote it.
    pub fn version(page: &[u8]) -> Option<u32> {
        let mut fields = Fields::of(page)?;
        (fields.take()? == *MAGIC).then(|| fields.word())?
    }

    pub fn decode(page: &[u8]) -> Option<Self> {
        let mut fields = Fields::of(page)?;
        if (fields.take()?, fields.word()?) != (*MAGIC, VERSION) {
            return None;
        }
        let (digest, slots, block_tokens) = (fields.take()?, fields.word()?, fields.word()?);
        let (shards, model_bytes) = (fields.word()?, fields.word()? as usize);
        let shard_bytes = (0..shards).map(|_| fields.word()).collect::<Option<_>>()?;
        let model = str::from_utf8(fields.0.get(..model_bytes)?).ok()?.into();
        let namespace = Namespace { digest, model, block_tokens, shard_bytes, shard_nodes: vec![] };
        namespace.validate().ok()?;
        slot_bytes(&namespace).checked_mul(u64::from(slots) * 2)?;
        Some(Self { namespace, slots })
    }
}

impl Entry {
    pub fn encode(&self, record: &mut [u8]) {
        let (checksum, last_use) = (self.checksum.to_le_bytes(), self.last_use.to_le_bytes());
        write_record(&[&self.key, &checksum, &last_use, &self.depth.to_le_bytes()], record);
    }

    /// Returns `None` for an empty slot, and for a damaged entry.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let mut fields = Fields::of(record)?;
        Some(Self {
            key: fields.take()?,
            checksum: u64::from_le_bytes(fields.take()?),
            last_use: u64::from_le_bytes(fields.take()?),
            depth: fields.word()?,
        })
    }
}
