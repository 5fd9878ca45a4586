//! Version 2 of the format in a bucket or a folder. Every later release must still read it.
//!
//! A pack holds consecutive blocks of a chain, and is named by the first of them. Some keys are
//! boundaries, at which every host starts a pack. A host that knows only a prompt's keys can thus
//! name a pack in each stretch of it. Each pack's header then gives the name of the next.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use kvcache_core::{CacheKind, Key, Namespace};
use twox_hash::XxHash3_64;

use super::store::Body;
use crate::remote::store::StoreResult;
use crate::remote::value::CHECKSUM_BYTES;
use crate::support::checksum_seed;

pub const ROOT: &str = "kvcache/v2/";
/// A header starts with the magic and the number of blocks.
pub const PREAMBLE_BYTES: usize = 16;

const MAGIC: &[u8; 8] = b"KVCPACK2";
const ENTRY_BYTES: usize = size_of::<Key>() + size_of::<u64>();
/// Boundaries lie this far apart on average, by whichever limit comes first.
const INTERVAL_BYTES: u64 = 16 << 20;
const INTERVAL_BLOCKS: u64 = 256;

pub fn prefix(digest: &Key) -> String {
    format!("{ROOT}{}/", hex::encode(digest))
}

/// How one namespace's blocks are packed.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub digest: Key,
    pub is_sparse: bool,
    pub is_state: bool,
    /// The size of a block's value if it is not compressed.
    pub value_bytes_max: u64,
    interval: u64,
}

impl Layout {
    pub fn of(namespace: &Namespace) -> Self {
        let (kind, block_bytes) = (namespace.model.kind, namespace.block_bytes());
        let interval = match kind {
            // A hit needs only one state, and few neighbouring states are stored.
            CacheKind::State => 1,
            _ => (INTERVAL_BYTES / block_bytes.max(1)).clamp(1, INTERVAL_BLOCKS),
        };
        let value_bytes_max = CHECKSUM_BYTES as u64 + block_bytes;
        let (is_sparse, is_state) = (kind.is_sparse(), kind == CacheKind::State);
        Self { digest: namespace.digest, is_sparse, is_state, value_bytes_max, interval }
    }

    pub fn is_boundary(&self, key: &Key) -> bool {
        u64::from((&key[..]).get_u32_le()).is_multiple_of(self.interval)
    }

    pub fn blocks_max(&self) -> usize {
        2 * self.interval as usize
    }

    pub fn header_bytes_max(&self) -> u64 {
        header_bytes(self.blocks_max()) as u64
    }

    pub fn name(&self, first: &Key) -> String {
        prefix(&self.digest) + &hex::encode(first)
    }

    pub fn seed(&self, key: &Key) -> u64 {
        checksum_seed(&self.digest, key)
    }
}

/// The keys of a pack's blocks, and where their values are.
#[derive(Debug, PartialEq, Eq)]
pub struct Header {
    pub keys: Vec<Key>,
    /// The offset of each value in the pack, followed by the pack's size.
    offsets: Vec<u64>,
}

impl Header {
    /// Takes each block's key and the length of its value.
    pub fn new(entries: impl IntoIterator<Item = (Key, u64)>) -> Self {
        let (keys, lengths): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let mut offsets = vec![header_bytes(keys.len()) as u64];
        for (index, length) in lengths.into_iter().enumerate() {
            offsets.push(offsets[index] + length);
        }
        Self { keys, offsets }
    }

    /// Where the values of these blocks are in the pack.
    pub fn bytes_of(&self, blocks: Range<usize>) -> Range<u64> {
        self.offsets[blocks.start]..self.offsets[blocks.end]
    }

    pub fn value_bytes(&self, index: usize) -> u64 {
        self.offsets[index + 1] - self.offsets[index]
    }

    /// How many leading `keys` the pack has, from its block at `index` on.
    pub fn matching<'a>(&self, index: usize, keys: impl IntoIterator<Item = &'a Key>) -> usize {
        self.keys[index..].iter().zip(keys).take_while(|(own, other)| own == other).count()
    }

    pub fn encode(&self, layout: &Layout) -> Bytes {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u64_le(self.keys.len() as u64);
        for (index, key) in self.keys.iter().enumerate() {
            bytes.put_slice(key);
            bytes.put_u64_le(self.value_bytes(index));
        }
        bytes.put_u64_le(XxHash3_64::oneshot_with_seed(layout.seed(&self.keys[0]), &bytes));
        bytes.into()
    }

    /// Reads the header of the pack that `first` names. Returns `None` if it is damaged.
    pub async fn read(body: &mut Body, layout: &Layout, first: &Key) -> StoreResult<Option<Self>> {
        let Some(preamble) = body.take(PREAMBLE_BYTES).await? else { return Ok(None) };
        let count = block_count(&preamble).filter(|&count| count <= layout.blocks_max());
        let Some(count) = count else { return Ok(None) };
        let rest = body.take(header_bytes(count) - PREAMBLE_BYTES).await?;
        Ok(rest.and_then(|rest| Self::decode(&[preamble, rest].concat(), layout, first)))
    }

    fn decode(bytes: &[u8], layout: &Layout, first: &Key) -> Option<Self> {
        let (checked, checksum) = bytes.split_last_chunk()?;
        let is_intact = XxHash3_64::oneshot_with_seed(layout.seed(first), checked)
            == u64::from_le_bytes(*checksum);
        let entries = checked[PREAMBLE_BYTES..].chunks_exact(ENTRY_BYTES).map(|entry| {
            let (key, mut length) = entry.split_first_chunk()?;
            Some((*key, length.get_u64_le()))
                .filter(|(_, length)| *length <= layout.value_bytes_max)
        });
        let header = Self::new(entries.collect::<Option<Vec<_>>>()?);
        (is_intact && header.keys.first() == Some(first)).then_some(header)
    }
}

/// The number of blocks that a pack claims to have.
pub fn block_count(preamble: &[u8]) -> Option<usize> {
    let count = u64::from_le_bytes(preamble.strip_prefix(MAGIC)?.try_into().ok()?);
    (1..=2 * INTERVAL_BLOCKS).contains(&count).then_some(count as usize)
}

fn header_bytes(blocks: usize) -> usize {
    PREAMBLE_BYTES + blocks * ENTRY_BYTES + CHECKSUM_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hosts and releases that disagreed on this would not find each other's packs.
    #[test]
    fn boundaries_follow_from_the_block_size_and_the_kind_of_cache() {
        for (model, shard_bytes, interval) in [
            ("m", vec![1], 256u32),
            ("m", vec![64 << 10], 256),
            ("m (window)", vec![1 << 20, 1 << 20], 8),
            ("m", vec![5 << 20], 3),
            ("m", vec![1 << 30], 1),
            ("m (state)", vec![1024], 1),
        ] {
            let (digest, model, shard_nodes) = ([0; 32], model.into(), Vec::new());
            let layout = Layout::of(&Namespace {
                digest,
                model,
                block_tokens: 16,
                shard_bytes,
                shard_nodes,
            });
            for number in 0..1000u32 {
                let mut key = [0xff; 32];
                key[..4].copy_from_slice(&number.to_le_bytes());
                assert_eq!(layout.is_boundary(&key), number % interval == 0);
            }
        }
    }
}
