//! A block's name and value in a store. Every later release must still read them.

use std::cmp::Ordering;

use bytes::Bytes;
use kvcache_core::Key;
use kvcache_transfer::{Span, spans};
use twox_hash::XxHash3_64;

use super::store::ROOT;
use crate::compression::Compressor;

/// A value is a checksum of the block's raw bytes, of this size, and then the block.
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

pub fn prefix(digest: &Key) -> String {
    format!("{ROOT}{}/", hex::encode(digest))
}

pub fn name(digest: &Key, key: &Key) -> String {
    prefix(digest) + &hex::encode(key)
}

/// A value is shorter than `CHECKSUM_BYTES` and the block together only if it is compressed.
pub fn encode(block: &[Span], seed: u64, compressor: &Compressor) -> Bytes {
    let mut value = Vec::from(spans::checksum(block, seed).to_le_bytes());
    if !compressor.compress(block, &mut value) {
        spans::gather(block, &mut value);
    }
    value.into()
}

/// Fills the block, and returns whether it then matches the value's checksum.
pub fn decode(value: &[u8], block: &[Span], seed: u64, compressor: &Compressor) -> bool {
    let Some((checksum, bytes)) = value.split_first_chunk() else { return false };
    let checksum = u64::from_le_bytes(*checksum);
    match bytes.len().cmp(&spans::len(block)) {
        Ordering::Less => {
            compressor.decompress(bytes, block) && spans::checksum(block, seed) == checksum
        }
        Ordering::Equal if XxHash3_64::oneshot_with_seed(seed, bytes) == checksum => {
            spans::scatter(bytes, block);
            true
        }
        _ => false,
    }
}
