//! The cache's state machine.
//!
//! A shard of a block is empty, being written, or committed and immutable. It is committed only
//! after the same shard of its parent, so the blocks that are hits always form whole prefixes.

mod advice;
mod allocate;
mod clear;
mod duplicates;
mod fill;
mod locate;
mod pins;
mod quotas;
mod restore;
mod shrink;
mod snapshot;
mod sparse;
mod stage;
mod write_back;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use fill::{Fill, FillId};
pub use pins::PinnedPrefix;
pub use shrink::Relocation;
pub use snapshot::{Export, Snapshot};
pub use sparse::{Match, PromptPart};
pub use stage::StagedStore;
pub use write_back::{BlockRef, BlockView, Change};

use crate::allocator::append_slot;
use crate::arenas::Arenas;
use crate::eviction::Scorer;
use crate::hbm::{Hbm, HbmUsage, Use};
use crate::hints::Hints;
use crate::ids::{BlockId, ClientId, EngineId, GpuId, LeaseId, NamespaceId};
use crate::index::{Block, Index};
use crate::lease::{Access, Lease, Leases};
use crate::listing::Listing;
use crate::namespace::Namespaces;
use crate::staging::Staging;
use crate::{Error, Grant, Key, Namespace, NamespaceUsage, Policy, SizeEstimate};

/// Work that grows with the pool is done this many blocks at a time, so that lookups can be served
/// in between.
const STEP_BLOCKS: usize = 1024;

/// Totals since the cache was made.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Counters {
    #[prost(uint64, tag = "1")]
    pub lookups: u64,
    #[prost(uint64)]
    pub looked_up_blocks: u64,
    #[prost(uint64)]
    pub hit_blocks: u64,
    #[prost(uint64)]
    pub loaded_bytes: u64,
    #[prost(uint64)]
    pub stored_bytes: u64,
    #[prost(uint64)]
    pub evicted_blocks: u64,
    /// Blocks that were not stored because every evictable block scored higher.
    #[prost(uint64)]
    pub declined_blocks: u64,
}

#[derive(Clone, Debug)]
pub struct Usage {
    pub pool_bytes: u64,
    pub used_bytes: u64,
    pub blocks: u64,
    pub leases: u64,
    pub pins: u64,
    pub pinned_bytes: u64,
    /// The most DRAM that each of these models may take.
    pub quotas: BTreeMap<String, u64>,
    pub counters: Counters,
    pub namespaces: Vec<NamespaceUsage>,
    pub gpus: Vec<HbmUsage>,
    pub policy: Policy,
    /// The policy that evicts at present: LRU, unless the learned one has lately had more hits.
    pub leader: Policy,
    pub remembered_blocks: u64,
    /// The hit rates of other pool sizes and of the real one, smallest first.
    pub estimates: Vec<SizeEstimate>,
}

impl Usage {
    pub fn quota_of(&self, namespace: &Namespace) -> Option<u64> {
        let own = self.quotas.iter().filter(|(model, _)| namespace.is_of_model(model));
        own.map(|(_, &bytes)| bytes).min()
    }
}

/// Each `now` is the time since any fixed moment of the caller's choice.
#[derive(Debug)]
pub struct Cache {
    index: Index,
    scorer: Scorer,
    allocator: Arenas,
    gpus: Vec<Hbm>,
    namespaces: Namespaces,
    leases: Leases,
    hints: Hints,
    counters: Counters,
    pins: HashMap<Key, pins::Pin>,
    quotas: BTreeMap<String, u64>,
    /// When each namespace was last cleared, on the clock of eviction's history.
    cleared_at: HashMap<Key, u64>,
    /// The clients whose engines have reported duplicates.
    engines: HashMap<ClientId, EngineId>,
    /// See [`Self::with_eviction_limit`].
    evictions_left: usize,
    /// See [`Self::freeze`].
    is_frozen: bool,
    /// Blocks that were hidden one by one, while something referenced them.
    hidden: Vec<BlockId>,
    staging: Staging,
    /// What each lower tier has, by its id.
    listings: Vec<Listing>,
    /// The size of the blocks that are being read from lower tiers, without staged ones.
    filling_bytes: u64,
    /// This log starts with the first call of `take_completed`, and the next with `take_changes`.
    completed: Option<Vec<Key>>,
    changes: Option<Vec<Change>>,
}

impl Default for Cache {
    fn default() -> Self {
        Self::new(Policy::default())
    }
}

impl Cache {
    pub fn new(policy: Policy) -> Self {
        Self {
            index: Index::new(policy),
            scorer: Scorer::new(policy),
            allocator: Arenas::default(),
            gpus: Vec::new(),
            namespaces: Namespaces::default(),
            leases: Leases::default(),
            hints: Hints::default(),
            counters: Counters::default(),
            pins: HashMap::new(),
            quotas: BTreeMap::new(),
            cleared_at: HashMap::new(),
            engines: HashMap::new(),
            evictions_left: usize::MAX,
            is_frozen: false,
            hidden: Vec::new(),
            staging: Staging::default(),
            listings: Vec::new(),
            filling_bytes: 0,
            completed: None,
            changes: None,
        }
    }

    /// A cache that also estimates the hit rates of half, twice and four times its pool.
    pub fn with_estimates(policy: Policy) -> Self {
        let mut cache = Self::new(policy);
        cache.scorer.estimate_other_sizes();
        cache
    }

    /// Grows the pool. Segments are numbered from zero in the order added.
    pub fn add_segment(&mut self, bytes: u32) {
        self.add_segment_on(bytes, None);
    }

    /// Grows the pool by a segment that is on this NUMA node.
    pub fn add_segment_on(&mut self, bytes: u32, node: Option<u32>) {
        self.allocator.add_segment(bytes, node);
    }

    /// Adds one GPU's part of the HBM tier.
    pub fn add_gpu(&mut self, segment_bytes: &[u32]) -> GpuId {
        self.gpus.push(Hbm::new(segment_bytes));
        self.gpus.len() - 1
    }

    pub fn add_client(&mut self, client: ClientId) {
        self.leases.add_client(client);
    }

    /// Abandons the client's leases. Call this only when it can no longer be copying.
    pub fn remove_client(&mut self, client: ClientId) {
        self.forget_duplicates(client);
        for lease in self.leases.remove_client(client) {
            self.end_lease(&lease, false);
        }
    }

    /// Counts the leading `keys` that are hits, marks them as used, and protects them with a hint.
    pub fn lookup(&mut self, keys: &[Key], now: Duration) -> usize {
        self.observe(keys, now);
        self.lookup_again(keys, now)
    }

    /// Repeats a request's lookup, without teaching eviction that its prompt has come back.
    pub fn lookup_again(&mut self, keys: &[Key], now: Duration) -> usize {
        let hit = self.refresh_prefix(keys, now);
        self.count_lookup(keys.len(), hit);
        hit
    }

    /// Counts the leading `keys` that are hits, and changes nothing.
    pub fn leading_hits(&self, keys: &[Key]) -> usize {
        self.index.longest_prefix(keys, Block::is_complete).map_or(0, |(hit, _)| hit)
    }

    /// Leases one shard of as many leading `keys` as are hits, for reading.
    pub fn begin_load(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        self.begin_load_on(None, client, namespace, shard, keys)
    }

    /// Like [`Self::begin_load`], but reads from the HBM tier of `gpu` and promotes what it lacks.
    pub fn begin_load_on(
        &mut self,
        gpu: Option<GpuId>,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        let Some((blocks, tip)) = self.index.longest_prefix(keys, Block::is_complete) else {
            return Ok(Grant::default());
        };
        self.check_chain(known, tip, &keys[..blocks])?;
        self.index.add_ref(tip);
        self.index.touch(tip);
        self.hints.note_load(&mut self.index, tip, shard);
        Ok(self.grant(client, Lease::run(Access::Load, tip, blocks, shard), gpu))
    }

    /// Leases one shard of the blocks that lack it, for writing. `parent` is the key before
    /// `keys`: the namespace digest at the start of a sequence.
    ///
    /// The grant stops short where no block of a lower score can be evicted, or another client
    /// is writing. It is empty if `parent` is gone: a block without its prefix could never be hit.
    pub fn begin_store(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        parent: &Key,
        keys: &[Key],
        now: Duration,
    ) -> Result<Grant, Error> {
        let known = self.check_store(client, namespace, shard)?;
        let has_shard =
            |block: &Block| Some(block.namespace) == known && block.committed.contains(shard);
        let (skipped, base) = match self.index.longest_prefix(keys, has_shard) {
            Some((skipped, base)) => {
                self.check_chain(known, base, &keys[..skipped])?;
                (skipped, Some(base))
            }
            None if *parent == namespace.digest => (0, None),
            None => match self.index.longest_prefix(&[*parent], has_shard) {
                Some((_, base)) => (0, Some(base)),
                None => return Ok(Grant::default()),
            },
        };

        self.hints.expire(&mut self.index, now);
        let (tip, blocks) = self.claim_run(namespace, shard, base, &keys[skipped..]);
        let Some(tip) = tip else { return Ok(Grant::default()) };
        self.index.touch(tip);
        self.index.note_if_finished(tip, &self.scorer);
        if blocks == 0 {
            self.index.release(tip);
            return Ok(Grant { skipped, ..Grant::default() });
        }
        let lease = Lease::run(Access::Store, tip, blocks, shard);
        Ok(Grant { skipped, ..self.grant(client, lease, None) })
    }

    /// Ends a lease. A store becomes visible if it was `copied` in full, and is dropped if not.
    pub fn finish(&mut self, client: ClientId, lease: LeaseId, copied: bool) -> Result<(), Error> {
        let lease = self.leases.remove(client, lease)?;
        self.end_lease(&lease, copied);
        Ok(())
    }

    /// Releases the hints, pins and staged blocks whose time is up. Call it regularly.
    pub fn expire(&mut self, now: Duration) {
        self.hints.expire(&mut self.index, now);
        self.expire_pins(now);
        self.scorer.expire(now);
        if !self.is_frozen {
            self.sweep_staging(now, |_| false);
            self.sweep_hidden();
        }
    }

    /// Removes a few blocks that have been cleared or exceed a quota. Returns whether there may be
    /// more. Call it regularly, since blocks in use can be removed only later.
    pub fn reclaim(&mut self) -> bool {
        if self.is_frozen {
            return false;
        }
        let cleared = self.remove_cleared(STEP_BLOCKS);
        cleared + self.enforce_quotas(STEP_BLOCKS - cleared) == STEP_BLOCKS
    }

    /// Gives the namespace's blocks its present label, since an engine can be served by a new name.
    pub fn relabel(&mut self, namespace: &Namespace) {
        self.namespaces.relabel(namespace);
    }

    pub fn pool_bytes(&self) -> u64 {
        self.allocator.total_bytes()
    }

    pub fn usage(&self) -> Usage {
        Usage {
            pool_bytes: self.allocator.total_bytes(),
            used_bytes: self.allocator.total_bytes() - self.allocator.free_bytes(),
            blocks: self.index.len() as u64,
            leases: self.leases.len() as u64,
            pins: self.pins.len() as u64,
            pinned_bytes: self.pinned_bytes(),
            quotas: self.quotas.clone(),
            counters: self.counters,
            namespaces: self.namespaces.usage(),
            gpus: self.gpus.iter().map(Hbm::usage).collect(),
            policy: self.scorer.policy(),
            leader: self.scorer.leader(),
            remembered_blocks: self.scorer.remembered_blocks() as u64,
            estimates: self.scorer.estimates(),
        }
    }

    fn observe(&mut self, keys: &[Key], now: Duration) {
        self.scorer.observe(keys, now);
        if let Some((found, tip)) = self.index.longest_prefix(keys, |_| true) {
            self.index.get_mut(tip).history_node = self.scorer.node_of_last(&keys[..found]);
        }
        self.index.rank(&self.scorer, 0);
    }

    fn refresh_prefix(&mut self, keys: &[Key], now: Duration) -> usize {
        let Some((hit, tip)) = self.index.longest_prefix(keys, Block::is_complete) else {
            return 0;
        };
        self.hints.add(&mut self.index, tip, now);
        self.index.touch(tip);
        hit
    }

    fn count_lookup(&mut self, blocks: usize, hit: usize) {
        self.counters.lookups += 1;
        self.counters.looked_up_blocks += blocks as u64;
        self.counters.hit_blocks += hit as u64;
    }

    fn check_store(
        &self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
    ) -> Result<Option<NamespaceId>, Error> {
        match self.check_request(client, namespace, shard)? {
            None if self.namespaces.is_full() => Err(Error::TooManyNamespaces),
            known => Ok(known),
        }
    }

    fn check_request(
        &self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
    ) -> Result<Option<NamespaceId>, Error> {
        self.leases.check_limit(client)?;
        namespace.validate_shard(shard)?;
        self.namespaces.find(namespace)
    }

    /// The binary search assumes that the keys form a chain, so check that before any byte moves.
    fn check_chain(
        &self,
        namespace: Option<NamespaceId>,
        tip: BlockId,
        keys: &[Key],
    ) -> Result<(), Error> {
        let stored = self.index.ancestry(tip).take(keys.len()).map(|block| &block.key);
        if Some(self.index.get(tip).namespace) == namespace && stored.eq(keys.iter().rev()) {
            Ok(())
        } else {
            Err(Error::BrokenChain)
        }
    }

    fn shard_bytes(&self, lease: &Lease) -> u32 {
        self.namespaces.get(self.index.get(lease.tip).namespace).shard_bytes[lease.shard]
    }

    fn grant(&mut self, client: ClientId, mut lease: Lease, gpu: Option<GpuId>) -> Grant {
        let (shard, bytes) = (lease.shard, self.shard_bytes(&lease));
        let run = lease.sparse.clone().unwrap_or_else(|| self.index.run(lease.tip, lease.blocks));
        lease.hbm =
            gpu.and_then(|gpu| Some((gpu, self.gpus.get_mut(gpu)?.claim(&run, shard, bytes))));
        let mut grant = Grant { blocks: lease.blocks, ..Grant::default() };
        for (position, &block) in run.iter().enumerate() {
            let mut source = &self.index.get(block).slots[shard][..];
            match lease.hbm.as_ref().map(|(gpu, claim)| (&self.gpus[*gpu], claim[position].1)) {
                Some((hbm, Use::Read)) => source = hbm.slot(block, shard),
                Some((hbm, Use::Promote)) => {
                    grant.promoted.push(position as u32);
                    append_slot(&mut grant.promoted_extents, hbm.slot(block, shard), bytes);
                }
                _ => {}
            }
            append_slot(&mut grant.extents, source, bytes);
        }
        Grant { lease: Some(self.leases.insert(client, lease)), ..grant }
    }

    fn end_lease(&mut self, lease: &Lease, copied: bool) {
        let blocks_moved = if copied { lease.blocks as u64 } else { 0 };
        let shard_bytes = self.shard_bytes(lease);
        let bytes_moved = blocks_moved * u64::from(shard_bytes);
        if let Some((gpu, claim)) = &lease.hbm {
            self.gpus[*gpu].release(claim, lease.shard, shard_bytes, copied);
        }
        match lease.access {
            Access::Load => self.counters.loaded_bytes += bytes_moved,
            Access::Store => self.counters.stored_bytes += bytes_moved,
        }
        for (tip, blocks) in lease.runs() {
            self.index.release(tip);
            if lease.access == Access::Store {
                self.end_writing(tip, blocks, lease.shard, copied);
            }
        }
    }

    fn end_writing(&mut self, tip: BlockId, blocks: usize, shard: usize, copied: bool) {
        let (mut next, mut completed) = (Some(tip), Vec::new());
        let is_logged = self.completed.is_some() || self.changes.is_some();
        for _ in 0..blocks {
            let Some(id) = next else { break };
            let block = self.index.get_mut(id);
            block.writing.remove(shard);
            if copied {
                block.committed.insert(shard);
                if is_logged && block.is_complete() {
                    completed.push(id);
                }
            }
            next = block.parent;
            if block.is_unused() && !self.is_frozen {
                self.index.add_ref(id);
                self.remove_block(id);
                next.inspect(|&parent| self.index.release(parent));
            }
        }
        completed.into_iter().rev().for_each(|id| self.note_completed(id));
    }
}
