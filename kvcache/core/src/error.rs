//! The cache's limits, and the errors of calls that it refuses.

use crate::{ByteSize, LeaseId};

pub const LEASES_PER_CLIENT_MAX: usize = 1024;
pub const NAMESPACES_MAX: usize = 1024;
pub const PINS_MAX: usize = 1024;
pub const QUOTAS_MAX: usize = 1024;

/// Why a call was refused. A refused call changes nothing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("unknown session: connect to the pool socket first, and keep it open")]
    UnknownClient,
    #[error("this session holds no lease {0}")]
    UnknownLease(LeaseId),
    #[error("a session may hold at most {LEASES_PER_CLIENT_MAX} leases")]
    TooManyLeases,
    #[error("at most {NAMESPACES_MAX} namespaces may be in use at once")]
    TooManyNamespaces,
    #[error("invalid namespace: {0}")]
    InvalidNamespace(String),
    #[error("the namespace digest is already in use with other block or shard sizes")]
    NamespaceConflict,
    #[error("shard {shard} is out of range: the namespace has {shards}")]
    NoSuchShard { shard: usize, shards: usize },
    #[error("the keys are not consecutive blocks of one prefix in this namespace")]
    BrokenChain,
    #[error("at most {PINS_MAX} prefixes may be pinned at once")]
    TooManyPins,
    #[error("pins may take half of the pool, which is {limit}, and these would take {wanted}")]
    PinsTooLarge { wanted: ByteSize, limit: ByteSize },
    #[error("at most {QUOTAS_MAX} models may have a quota")]
    TooManyQuotas,
}
