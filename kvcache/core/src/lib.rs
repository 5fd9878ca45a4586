//! The cache's decisions: keys, index, allocator, leases, eviction, and where each block resides.
//!
//! Nothing here does I/O, reads a clock or starts a thread, so tests and simulations drive the
//! same code as the daemon.

mod allocator;
mod arenas;
pub mod block_ids;
mod cache;
mod candidates;
mod children;
mod error;
mod eviction;
mod extent;
mod hbm;
mod hints;
mod holes;
mod ids;
mod index;
mod key;
mod lease;
mod listing;
mod namespace;
mod recent_text;
mod size;
mod staging;
pub mod tables;

pub use cache::{
    BlockRef, BlockView, Cache, Change, Counters, Export, Fill, FillId, Match, PinnedPrefix,
    PromptPart, Relocation, Snapshot, StagedStore, Usage,
};
pub use error::{Error, LEASES_PER_CLIENT_MAX, NAMESPACES_MAX, PINS_MAX, QUOTAS_MAX};
pub use eviction::{Policy, Recollection, SizeEstimate, UnknownPolicy};
pub use extent::Extent;
pub use hbm::{FIRST_HBM_SEGMENT, HbmUsage};
pub use hints::HINT_LIFETIME;
pub use holes::Holes;
pub use ids::{ClientId, GpuId, LeaseId, TierId};
pub use key::{Extra, ExtraTag, KEY_BYTES, Key, KeyChain};
pub use lease::Grant;
pub use listing::{Fingerprint, Listing, TierSet};
pub use namespace::{CacheKind, ModelLabel, Namespace, NamespaceUsage, SHARDS_MAX};
pub use recent_text::{RecentText, Recognition, Text};
pub use size::{ByteSize, SizeError};
