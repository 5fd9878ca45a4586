//! The ids that the cache's modules share.

/// A session's id.
pub type ClientId = u64;
pub type LeaseId = u64;
/// GPUs are numbered from zero in the order added.
pub type GpuId = usize;
/// The tiers below DRAM are numbered from zero, fastest first. There are at most eight.
pub type TierId = usize;

pub(crate) type BlockId = u32;
pub(crate) type NamespaceId = u16;
/// Stands for an engine's own cache, until that is reset or its session ends. No id is reused.
pub(crate) type EngineId = u32;
pub(crate) const NO_ENGINE: EngineId = 0;
