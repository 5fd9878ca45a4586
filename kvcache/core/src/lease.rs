//! Leases: a client's right to copy from or to some slots. No timer ever ends one.

use std::collections::HashMap;

use crate::hbm::{GpuId, Use};
use crate::index::BlockId;
use crate::{Error, Extent};

pub const LEASES_PER_CLIENT_MAX: usize = 1024;

pub type ClientId = u64;
pub type LeaseId = u64;

/// The answer to a request to load or store a run of blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Present when `blocks` is not zero.
    pub lease: Option<LeaseId>,
    /// Leading blocks of a store that the pool already has.
    pub skipped: usize,
    /// The blocks to copy, which follow the skipped ones.
    pub blocks: usize,
    /// Joined in order, these are exactly the bytes of the shard of each of those blocks.
    pub extents: Vec<Extent>,
    /// Places in a load's run of the blocks to copy into the HBM tier once they are loaded.
    pub promoted: Vec<u32>,
    /// Where those go.
    pub promoted_extents: Vec<Extent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Load,
    Store,
}

/// One shard of `blocks` consecutive blocks that end at `tip`, on which it has a hold.
#[derive(Debug)]
pub(crate) struct Lease {
    pub access: Access,
    pub tip: BlockId,
    pub blocks: usize,
    pub shard: usize,
    /// The blocks, if they are sparse. It then has a hold on each.
    pub sparse: Option<Vec<BlockId>>,
    /// A load's use of the HBM tier, block by block.
    pub hbm: Option<(GpuId, Vec<(BlockId, Use)>)>,
}

impl Lease {
    pub fn run(access: Access, tip: BlockId, blocks: usize, shard: usize) -> Self {
        Self { access, tip, blocks, shard, sparse: None, hbm: None }
    }

    pub fn sparse(access: Access, blocks: Vec<BlockId>, shard: usize) -> Option<Self> {
        let run = Self::run(access, *blocks.last()?, blocks.len(), shard);
        Some(Self { sparse: Some(blocks), ..run })
    }

    /// Each block that it holds, and the length of the run that ends there.
    pub fn runs(&self) -> impl Iterator<Item = (BlockId, usize)> {
        let whole = self.sparse.is_none().then_some((self.tip, self.blocks));
        self.sparse.iter().flatten().map(|&block| (block, 1)).chain(whole)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Leases {
    by_client: HashMap<ClientId, HashMap<LeaseId, Lease>>,
    pub last_id: LeaseId,
}

impl Leases {
    pub fn add_client(&mut self, client: ClientId) {
        self.by_client.entry(client).or_default();
    }

    pub fn remove_client(&mut self, client: ClientId) -> Vec<Lease> {
        self.by_client.remove(&client).into_iter().flat_map(HashMap::into_values).collect()
    }

    pub fn check_room(&self, client: ClientId) -> Result<(), Error> {
        let held = self.by_client.get(&client).ok_or(Error::UnknownClient)?;
        if held.len() < LEASES_PER_CLIENT_MAX { Ok(()) } else { Err(Error::TooManyLeases) }
    }

    /// Call [`Self::check_room`] first.
    pub fn insert(&mut self, client: ClientId, lease: Lease) -> LeaseId {
        self.last_id += 1;
        self.by_client.entry(client).or_default().insert(self.last_id, lease);
        self.last_id
    }

    pub fn remove(&mut self, client: ClientId, lease: LeaseId) -> Result<Lease, Error> {
        let held = self.by_client.get_mut(&client).ok_or(Error::UnknownClient)?;
        held.remove(&lease).ok_or(Error::UnknownLease(lease))
    }

    /// Puts back a lease that an earlier daemon gave.
    pub fn restore(&mut self, client: ClientId, id: LeaseId, lease: Lease) {
        self.by_client.entry(client).or_default().insert(id, lease);
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, LeaseId, &Lease)> {
        let clients = self.by_client.iter();
        clients.flat_map(|(&client, held)| held.iter().map(move |(&id, lease)| (client, id, lease)))
    }

    pub fn len(&self) -> usize {
        self.by_client.values().map(HashMap::len).sum()
    }
}
