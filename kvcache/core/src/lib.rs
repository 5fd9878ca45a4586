//! The cache's decisions: keys, index, allocator, leases and eviction.
//!
//! Nothing here does I/O, reads a clock or starts a thread, so tests and simulations drive the
//! same code as the daemon.

mod allocator;
mod arenas;
mod cache;
mod candidates;
mod error;
mod eviction;
mod hbm;
mod hints;
mod index;
mod key;
mod lease;
mod namespace;
mod size;

pub use allocator::Extent;
pub use cache::{
    Cache, Counters, Fill, FillId, Held, Hold, Match, PINS_MAX, QUOTAS_MAX, Relocation, Snapshot,
    SparseGrant, Usage, Wanted,
};
pub use error::Error;
pub use eviction::{Policy, SizeEstimate, UnknownPolicy};
pub use hbm::{FIRST_HBM_SEGMENT, GpuId, HbmUsage};
pub use hints::HINT_LIFETIME;
pub use key::{Extra, ExtraTag, KEY_BYTES, Key, KeyChain};
pub use lease::{ClientId, Grant, LEASES_PER_CLIENT_MAX, LeaseId};
pub use namespace::{NAMESPACES_MAX, Namespace, NamespaceUsage, SHARDS_MAX};
pub use size::{ByteSize, SizeError};
