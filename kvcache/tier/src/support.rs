//! Small functions that every tier needs.

use kvcache_core::Key;
use twox_hash::XxHash3_64;

/// Ties a checksum to its block, so that good bytes in the wrong place fail the check too.
pub fn checksum_seed(digest: &Key, key: &Key) -> u64 {
    XxHash3_64::oneshot([*digest, *key].as_flattened())
}
