//! The tiers below DRAM. Each moves whole blocks to and from spans of the pool, and checks a sum
//! on the way back. docs/guides/tiers.md gives their formats.

pub mod disk;
pub mod remote;

use kvcache_core::Key;
use kvcache_transfer::Span;
use twox_hash::XxHash3_64;

/// A block in the pool. Whoever hands it over keeps its slots until the transfer has ended.
#[derive(Clone, Debug)]
pub struct Block {
    pub key: Key,
    /// The block before it in a chain. Only writes use it.
    pub parent: Option<Key>,
    /// Joined in order, these are its shards.
    pub spans: Vec<Span>,
}

/// How a read ended. Unless it was `Read`, the spans hold nothing of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Read,
    Absent,
    /// It was there, but not as it had been written. The tier has dropped it.
    Corrupt,
    Failed,
}

/// Ties a checksum to its block, so that good bytes in the wrong place fail it too.
fn checksum_seed(digest: &Key, key: &Key) -> u64 {
    XxHash3_64::oneshot([*digest, *key].as_flattened())
}

/// Lets loads and engines have the CPU before this thread.
fn lower_priority() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
}
