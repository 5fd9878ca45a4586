//! Leases: a client's right to copy from or to some slots. No timer ever ends one.

use std::collections::HashMap;

use crate::hbm::Use;
use crate::ids::{BlockId, ClientId, GpuId, LeaseId};
use crate::{Error, Extent, LEASES_PER_CLIENT_MAX};

/// The answer to a request to load or store a run of blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Present when `blocks` is not zero.
    pub lease: Option<LeaseId>,
    /// The number of a store's blocks that need no copy. In a chain they are the leading ones.
    pub skipped: usize,
    /// The number of blocks to copy. In a chain they follow the skipped ones.
    pub blocks: usize,
    /// For a sparse store, the positions in the request of the blocks to copy.
    pub places: Vec<u32>,
    /// Joined in order, these are exactly the bytes of the shard of each of those blocks.
    pub extents: Vec<Extent>,
    /// The positions of the blocks that a load copies on into the HBM tier.
    pub promoted: Vec<u32>,
    /// The HBM slots of the promoted blocks.
    pub promoted_extents: Vec<Extent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Load,
    Store,
}

/// One shard of `blocks` consecutive blocks that end at `tip`, to which the lease has a reference.
#[derive(Debug)]
pub(crate) struct Lease {
    pub access: Access,
    pub tip: BlockId,
    pub blocks: usize,
    pub shard: usize,
    /// The blocks, if they are sparse. The lease then has a reference to each.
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

    /// Each block that the lease references, and the length of the run that ends there.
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

    pub fn check_limit(&self, client: ClientId) -> Result<(), Error> {
        let held = self.by_client.get(&client).ok_or(Error::UnknownClient)?;
        if held.len() < LEASES_PER_CLIENT_MAX { Ok(()) } else { Err(Error::TooManyLeases) }
    }

    /// The caller must have passed [`Self::check_limit`].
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
