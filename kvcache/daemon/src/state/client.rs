//! What the daemon knows of one session.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kvcache_core::{GpuId, Key, LeaseId, Namespace};
use kvcache_proto::{parse_keys, parse_namespace, v1};
use kvcache_transfer::Direction;
use tokio::net::UnixStream;
use tonic::Status;

#[derive(Debug, Default)]
pub(crate) struct ClientInfo {
    pub pid: u32,
    /// This is empty until the client has attached.
    pub name: String,
    pub namespace: Option<Namespace>,
    /// The GPU whose HBM segments the client has asked for.
    pub gpu: Option<GpuId>,
    pub drops_segments: bool,
    /// Its namespace has been cleared since it last reported its duplicates.
    pub was_cleared: bool,
    pub sent: Sent,
    pub socket: Option<Arc<UnixStream>>,
    pub leases: HashMap<LeaseId, LeaseInfo>,
    pub last_load_ended: Option<Instant>,
    /// The client's jobs that have more blocks to come, by the numbers that it chose.
    pub cursors: HashMap<u64, Cursor>,
}

/// How many of each kind of message a client's pool socket has carried.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    pub dram: usize,
    pub hbm: usize,
    pub retired: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LeaseInfo {
    pub direction: Direction,
    pub is_write_back: bool,
    pub granted: Instant,
    /// What a load copies, if all of it is in DRAM. Otherwise zero.
    pub dram_load_bytes: u64,
}

/// One rank's load or store, and how far its grants have got.
#[derive(Debug)]
pub(crate) struct Cursor {
    pub direction: Direction,
    pub is_sparse: bool,
    /// The lower tiers were sent these blocks when they were first stored.
    pub is_write_back: bool,
    pub namespace: Namespace,
    pub shard: usize,
    parent: Key,
    keys: Vec<Key>,
    /// How many leading keys the grants so far have covered.
    pub position: usize,
}

impl Cursor {
    pub fn open(job: &v1::Job) -> Result<Self, Status> {
        let namespace = parse_namespace(job.namespace.as_ref())?;
        Ok(Self {
            direction: if job.store { Direction::Store } else { Direction::Load },
            is_sparse: job.sparse,
            is_write_back: job.write_back,
            shard: job.shard as usize,
            keys: parse_keys(&job.keys)?.to_vec(),
            parent: if job.store { job.parse_parent()? } else { namespace.digest },
            namespace,
            position: 0,
        })
    }

    /// The job from which [`Self::open`] makes this cursor again, after a takeover.
    pub fn job(&self) -> v1::Job {
        v1::Job {
            store: self.direction == Direction::Store,
            sparse: self.is_sparse,
            write_back: self.is_write_back,
            namespace: Some(self.namespace.clone().into()),
            shard: self.shard as u32,
            keys: self.keys.as_flattened().to_vec().into(),
            parent: self.parent.to_vec().into(),
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    pub fn remaining(&self) -> &[Key] {
        self.keys.get(self.position..).unwrap_or_default()
    }

    /// For a chain, the key before the remaining ones. For sparse blocks, their anchor.
    pub fn parent(&self) -> &Key {
        let previous = self.position.checked_sub(1).filter(|_| !self.is_sparse);
        previous.and_then(|previous| self.keys.get(previous)).unwrap_or(&self.parent)
    }
}
