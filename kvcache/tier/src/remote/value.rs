//! Version 1 of a block's name and value in a store. Every later release must still read them.

use bytes::Bytes;
use kvcache_core::Key;
use kvcache_transfer::{Span, spans};
use twox_hash::XxHash3_64;

use super::store::ROOT;

/// A value is a checksum of this size, and then the block's bytes.
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

pub fn prefix(digest: &Key) -> String {
    format!("{ROOT}{}/", hex::encode(digest))
}

pub fn name(digest: &Key, key: &Key) -> String {
    prefix(digest) + &hex::encode(key)
}

pub fn encode(block: &[Span], seed: u64) -> Bytes {
    let mut value = Vec::with_capacity(CHECKSUM_BYTES + spans::len(block));
    value.extend([0; CHECKSUM_BYTES]);
    spans::gather(block, &mut value);
    let (checksum, bytes) = value.split_at_mut(CHECKSUM_BYTES);
    checksum.copy_from_slice(&XxHash3_64::oneshot_with_seed(seed, bytes).to_le_bytes());
    value.into()
}

/// Returns the block's bytes, if there are `len` of them and they match their checksum.
pub fn decode(value: &[u8], len: usize, seed: u64) -> Option<&[u8]> {
    let (checksum, bytes) = value.split_first_chunk().filter(|(_, bytes)| bytes.len() == len)?;
    (XxHash3_64::oneshot_with_seed(seed, bytes) == u64::from_le_bytes(*checksum)).then_some(bytes)
}
