//! The cache's state, for a daemon that takes over the same memory.
//!
//! These are Protocol Buffers messages that later releases must read: add fields only at the end.
//! Blocks are in columns, which keeps the pause short. Hints and the policy's history are left out.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use prost::bytes::Bytes;

use super::{Cache, Counters};
use crate::allocator::Slot;
use crate::hbm::{HbmUsage, Replica, Use};
use crate::ids::BlockId;
use crate::index::{Block, Shards};
use crate::lease::{Access, Lease};
use crate::staging::Direction;
use crate::{Extent, KEY_BYTES, Key, Namespace};

const SPARSE: u32 = 1;
const HIDDEN: u32 = 2;
const STAGED_FROM_TIER: u32 = 4;
const STAGED_TO_TIER: u32 = 8;
const USES: [Use; 3] = [Use::Read, Use::Promote, Use::Bypass];

/// Each block is a row across the columns, and other records refer to it by that row's number.
#[derive(Clone, Message)]
pub struct Snapshot {
    #[prost(message, repeated, tag = "1")]
    namespaces: Vec<SavedNamespace>,
    #[prost(bytes = "bytes")]
    keys: Bytes,
    /// The parent's row plus one, or zero for none.
    #[prost(uint32, repeated)]
    parents: Vec<u32>,
    #[prost(uint32, repeated)]
    namespace_rows: Vec<u32>,
    #[prost(uint32, repeated)]
    flags: Vec<u32>,
    #[prost(uint64, repeated)]
    committed: Vec<u64>,
    #[prost(uint64, repeated)]
    writing: Vec<u64>,
    #[prost(uint64, repeated)]
    last_used: Vec<u64>,
    /// For each shard of each block: its number of extents, then their segment, offset and length.
    #[prost(fixed32, repeated)]
    slots: Vec<u32>,
    #[prost(message, repeated)]
    leases: Vec<SavedLease>,
    #[prost(uint64)]
    last_lease: u64,
    #[prost(message, repeated)]
    gpus: Vec<SavedGpu>,
    #[prost(message, repeated)]
    pins: Vec<SavedPin>,
    #[prost(btree_map = "string, uint64")]
    quotas: BTreeMap<String, u64>,
    #[prost(message, optional)]
    counters: Option<Counters>,
}

#[derive(Clone, Message)]
struct SavedNamespace {
    #[prost(bytes = "vec", tag = "1")]
    digest: Vec<u8>,
    #[prost(string)]
    model: String,
    #[prost(uint32)]
    block_tokens: u32,
    #[prost(uint32, repeated)]
    shard_bytes: Vec<u32>,
}

#[derive(Clone, Message)]
struct SavedLease {
    #[prost(fixed64, tag = "1")]
    client: u64,
    #[prost(uint64)]
    id: u64,
    #[prost(bool)]
    is_store: bool,
    #[prost(uint32)]
    shard: u32,
    #[prost(bool)]
    is_sparse: bool,
    #[prost(uint32, repeated)]
    blocks: Vec<u32>,
    #[prost(uint32, optional)]
    gpu: Option<u32>,
    /// For each block, an index into `USES`.
    #[prost(uint32, repeated)]
    uses: Vec<u32>,
}

#[derive(Clone, Message)]
struct SavedGpu {
    /// For each replica: its block, its shard, whether it is ready, its references, and its slot.
    #[prost(uint32, repeated, tag = "1")]
    replicas: Vec<u32>,
    #[prost(uint64, repeated)]
    last_used: Vec<u64>,
    #[prost(uint64)]
    loaded_bytes: u64,
    #[prost(uint64)]
    promoted_bytes: u64,
    #[prost(uint64)]
    demoted_shards: u64,
}

#[derive(Clone, Message)]
struct SavedPin {
    #[prost(bytes = "vec", tag = "1")]
    name: Vec<u8>,
    #[prost(uint32, repeated)]
    blocks: Vec<u32>,
    #[prost(uint64)]
    milliseconds_left: u64,
}

/// The format stores a staged block's key under this mask. Applying it again restores the key.
fn mask_if(is_staged: bool, key: &Key) -> Key {
    const MASK: &Key = b"a block passing through the pool";
    if is_staged { std::array::from_fn(|at| key[at] ^ MASK[at]) } else { *key }
}

fn write_slot(slot: &Slot, words: &mut Vec<u32>) {
    words.push(slot.len() as u32);
    words.extend(slot.iter().flat_map(|extent| [extent.segment, extent.offset, extent.len]));
}

fn read_slot(words: &mut impl Iterator<Item = u32>) -> Option<Slot> {
    let count = words.next()?;
    let mut extent =
        || Some(Extent { segment: words.next()?, offset: words.next()?, len: words.next()? });
    // One extent is the usual case, and collecting it would be several times slower.
    if count == 1 { Some(Slot::from([extent()?])) } else { (0..count).map(|_| extent()).collect() }
}

impl Cache {
    /// No fill may be in progress, and no segment closed.
    pub fn snapshot(&self, now: Duration) -> Snapshot {
        let mut rows = vec![0; self.index.id_limit()];
        self.index.iter().zip(0..).for_each(|((id, _), row)| rows[id as usize] = row);
        let row = |id: &BlockId| rows[*id as usize];
        let mut saved = Snapshot::default();
        let mut keys = Vec::with_capacity(self.index.len() * KEY_BYTES);
        let mut namespace_rows = vec![0; crate::NAMESPACES_MAX + 1];
        for (id, usage) in self.namespaces.iter() {
            namespace_rows[usize::from(id)] = saved.namespaces.len() as u32;
            let Namespace { digest, model, block_tokens, shard_bytes, .. } =
                usage.namespace.clone();
            let (digest, model) = (digest.to_vec(), model.to_string());
            saved.namespaces.push(SavedNamespace { digest, model, block_tokens, shard_bytes });
        }
        for (id, block) in self.index.iter() {
            let staged = block.is_staged.then(|| self.staging.get(id)).flatten();
            let direction = staged.map_or(0, |staged| match staged.direction {
                Direction::FromTier => STAGED_FROM_TIER,
                Direction::ToTier => STAGED_TO_TIER,
            });
            let flags = u32::from(block.is_sparse) * SPARSE + u32::from(block.is_hidden) * HIDDEN;
            keys.extend_from_slice(&mask_if(block.is_staged, &block.key));
            saved.parents.push(block.parent.map_or(0, |parent| row(&parent) + 1));
            saved.namespace_rows.push(namespace_rows[usize::from(block.namespace)]);
            saved.flags.push(flags + direction);
            saved.committed.push(block.committed.0);
            saved.writing.push(block.writing.0);
            saved.last_used.push(block.last_used);
            block.slots.iter().for_each(|slot| write_slot(slot, &mut saved.slots));
        }
        for (client, id, lease) in self.leases.iter() {
            let run = || self.index.run(lease.tip, lease.blocks);
            let claim = lease.hbm.iter().flat_map(|(_, claim)| claim);
            saved.leases.push(SavedLease {
                client,
                id,
                is_store: lease.access == Access::Store,
                shard: lease.shard as u32,
                is_sparse: lease.sparse.is_some(),
                blocks: lease.sparse.clone().unwrap_or_else(run).iter().map(row).collect(),
                gpu: lease.hbm.as_ref().map(|&(gpu, _)| gpu as u32),
                uses: claim.map(|&(_, usage)| usage as u32).collect(),
            });
        }
        for hbm in &self.gpus {
            let HbmUsage { loaded_bytes, promoted_bytes, demoted_shards, .. } = hbm.totals;
            let mut gpu =
                SavedGpu { loaded_bytes, promoted_bytes, demoted_shards, ..SavedGpu::default() };
            for ((block, shard), replica) in hbm.replicas() {
                gpu.replicas.extend([
                    row(block),
                    *shard as u32,
                    replica.ready.into(),
                    replica.ref_count,
                ]);
                write_slot(&replica.slot, &mut gpu.replicas);
                gpu.last_used.push(replica.last_used);
            }
            saved.gpus.push(gpu);
        }
        saved.pins.extend(self.pins.iter().map(|(name, pin)| SavedPin {
            name: name.to_vec(),
            blocks: pin.blocks.iter().map(row).collect(),
            milliseconds_left: pin.expires.saturating_sub(now).as_millis() as u64,
        }));
        let (last_lease, quotas) = (self.leases.last_id, self.quotas.clone());
        Snapshot { keys: keys.into(), last_lease, quotas, counters: Some(self.counters), ..saved }
    }

    /// Allocates the index's memory while the old daemon still serves, to keep the pause short.
    pub fn prepare_to_restore(&mut self, blocks: usize) {
        self.index.prefault(blocks + blocks / 16);
    }

    /// Fills a new cache that has the same segments and GPUs. Returns `None` if the snapshot does
    /// not fit them, after which the cache must not be used.
    pub fn restore(&mut self, saved: Snapshot, now: Duration) -> Option<()> {
        let count = self.restore_blocks(&saved, now)?;
        let all_exist = |blocks: &[BlockId]| blocks.iter().all(|&id| id < count).then_some(());
        for lease in saved.leases {
            all_exist(&lease.blocks)?;
            let access = if lease.is_store { Access::Store } else { Access::Load };
            let (tip, shard) = (*lease.blocks.last()?, lease.shard as usize);
            self.index.get(tip).slots.get(shard)?;
            let mut own = Lease::run(access, tip, lease.blocks.len(), shard);
            if let Some(gpu) = lease.gpu {
                self.gpus.get(gpu as usize)?;
                let claim = |(&block, &usage)| Some((block, *USES.get(usage as usize)?));
                let claim: Option<_> = lease.blocks.iter().zip(&lease.uses).map(claim).collect();
                own.hbm = Some((gpu as usize, claim?));
            }
            own.sparse = lease.is_sparse.then_some(lease.blocks);
            own.runs().for_each(|(block, _)| self.index.add_ref(block));
            self.leases.restore(lease.client, lease.id, own);
        }
        for (hbm, gpu) in self.gpus.iter_mut().zip(saved.gpus) {
            let mut words = gpu.replicas.into_iter();
            let replica = |last_used| {
                let [block, shard, ready, refs] = [(); 4].map(|()| words.next());
                let (slot, ready) = (read_slot(&mut words)?, ready? == 1);
                Some((
                    (block?, shard? as usize),
                    Replica { slot, ready, ref_count: refs?, last_used },
                ))
            };
            hbm.restore(gpu.last_used.into_iter().map(replica).collect::<Option<_>>()?)?;
            let SavedGpu { loaded_bytes, promoted_bytes, demoted_shards, .. } = gpu;
            hbm.totals = HbmUsage { loaded_bytes, promoted_bytes, demoted_shards, ..hbm.totals };
        }
        for pin in saved.pins {
            all_exist(&pin.blocks)?;
            let expires = now + Duration::from_millis(pin.milliseconds_left);
            self.add_pin(pin.name.try_into().ok()?, pin.blocks, expires);
        }
        (0..count).for_each(|id| self.index.release(id));
        if !saved.quotas.is_empty() {
            self.index.sort_by_namespace();
        }
        (self.leases.last_id, self.quotas) = (saved.last_lease, saved.quotas);
        self.counters = saved.counters?;
        Some(())
    }

    /// Gives each block its row as its id, and the caller a reference to it. Returns their number.
    fn restore_blocks(&mut self, saved: &Snapshot, now: Duration) -> Option<BlockId> {
        let namespace = |saved: &SavedNamespace| {
            let SavedNamespace { digest, model, block_tokens, shard_bytes } = saved.clone();
            let (digest, shard_nodes) = (digest.try_into().ok()?, Vec::new());
            let model = model.as_str().into();
            let namespace = Namespace { digest, model, block_tokens, shard_bytes, shard_nodes };
            namespace.validate().is_ok().then_some(namespace)
        };
        let namespaces: Vec<_> = saved.namespaces.iter().map(namespace).collect::<Option<_>>()?;
        let keys = saved.keys.as_chunks::<KEY_BYTES>().0;
        self.index.reserve(keys.len());
        let (mut words, mut used) = (saved.slots.iter().copied(), Vec::with_capacity(keys.len()));
        for (row, key) in keys.iter().enumerate() {
            let namespace = namespaces.get(*saved.namespace_rows.get(row)? as usize)?;
            let (shards, parent) = (namespace.shard_bytes.len(), saved.parents.get(row)?);
            let (flags, footprint) = (*saved.flags.get(row)?, namespace.block_footprint());
            let is_staged = flags & (STAGED_FROM_TIER | STAGED_TO_TIER) != 0;
            let (key, namespace) = (mask_if(is_staged, key), self.namespaces.add_block(namespace));
            let id = self.index.insert_unlisted(Block::new(key, parent.checked_sub(1), namespace));
            self.index.restore_last_use(id, *saved.last_used.get(row)?);
            let block = self.index.get_mut(id);
            for _ in 0..shards {
                let slot = read_slot(&mut words)?;
                used.extend_from_slice(&slot);
                block.slots.push(slot);
            }
            block.committed = Shards(*saved.committed.get(row)?);
            block.writing = Shards(*saved.writing.get(row)?);
            block.is_staged = is_staged;
            if flags & SPARSE != 0 {
                self.index.mark_sparse(id);
            }
            if flags & HIDDEN != 0 {
                self.hide(id);
            } else if is_staged {
                self.staging.list(key, id);
            }
            if is_staged {
                let is_load = flags & STAGED_FROM_TIER != 0;
                let direction = if is_load { Direction::FromTier } else { Direction::ToTier };
                self.index.add_ref(id);
                self.staging.insert(id, key, direction, None, footprint, now);
            }
        }
        self.index.list_all();
        for parent in saved.parents.iter().filter_map(|parent| parent.checked_sub(1)) {
            self.index.try_get(parent)?;
            self.index.add_ref(parent);
        }
        used.sort_unstable_by_key(|extent: &Extent| extent.address());
        self.allocator.occupy(&used)?;
        // The history knows none of these blocks, so the learned order would take them first.
        self.scorer.fall_back_to_lru();
        Some(keys.len() as BlockId)
    }
}
