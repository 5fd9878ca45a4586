//! How much memory the disk tier's index may take.

use kvcache_core::ByteSize;

/// A block takes about this much, here and in the daemon's index together.
const BLOCK_BYTES: u64 = 192;
/// The tier plans its growth with a margin on that.
const ENTRY_BYTES: u64 = 256;

#[derive(Debug, Clone, Copy)]
pub struct IndexMemory {
    /// The tier stops growing here. It still opens a directory that has grown further.
    pub budget: ByteSize,
    /// A directory whose index needs more than this is refused, and keeps its blocks.
    pub limit: ByteSize,
}

impl IndexMemory {
    pub(super) fn entries_max(self) -> u64 {
        self.budget.0 / ENTRY_BYTES
    }

    pub(super) fn fits(self, blocks: usize) -> bool {
        blocks as u64 <= self.limit.0 / BLOCK_BYTES
    }
}
