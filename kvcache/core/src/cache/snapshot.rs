//! The cache's state, for a daemon that takes over the same memory.
//!
//! These are Protocol Buffers messages that later releases must read: add fields only at the end.
//! Hints, duplicates and the policy's history are left out.
//!
//! The blocks are the bulk of it. They can be exported step by step and sent ahead, while the cache
//! is frozen but still serves lookups and loads. Only the rest then has to be sent in the pause.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use prost::bytes::Bytes;

use super::{Cache, Counters, STEP_BLOCKS};
use crate::allocator::Slot;
use crate::hbm::{HbmUsage, Use};
use crate::ids::BlockId;
use crate::lease::Access;
use crate::staging::Direction;
use crate::{KEY_BYTES, Key, Namespace};

pub(super) const SPARSE: u32 = 1;
pub(super) const HIDDEN: u32 = 2;
pub(super) const STAGED_FROM_TIER: u32 = 4;
pub(super) const STAGED_TO_TIER: u32 = 8;
/// The block is hidden only because its whole namespace has been cleared.
pub(super) const CLEARED: u32 = 16;
pub(super) const USES: [Use; 3] = [Use::Read, Use::Promote, Use::Bypass];

/// Each block is a row across the columns, and other records refer to it by that row's number.
#[derive(Clone, Message)]
pub struct Snapshot {
    #[prost(message, repeated, tag = "1")]
    pub(super) namespaces: Vec<SavedNamespace>,
    #[prost(bytes = "bytes")]
    pub(super) keys: Bytes,
    /// The parent's row plus one, or zero for none.
    #[prost(uint32, repeated)]
    pub(super) parents: Vec<u32>,
    #[prost(uint32, repeated)]
    pub(super) namespace_rows: Vec<u32>,
    #[prost(uint32, repeated)]
    pub(super) flags: Vec<u32>,
    #[prost(uint64, repeated)]
    pub(super) committed: Vec<u64>,
    #[prost(uint64, repeated)]
    pub(super) writing: Vec<u64>,
    #[prost(uint64, repeated)]
    pub(super) last_used: Vec<u64>,
    /// For each shard of each block: its number of extents, then their segment, offset and length.
    #[prost(fixed32, repeated)]
    pub(super) slots: Vec<u32>,
    #[prost(message, repeated)]
    pub(super) leases: Vec<SavedLease>,
    #[prost(uint64)]
    pub(super) last_lease: u64,
    #[prost(message, repeated)]
    pub(super) gpus: Vec<SavedGpu>,
    #[prost(message, repeated)]
    pub(super) pins: Vec<SavedPin>,
    #[prost(btree_map = "string, uint64")]
    pub(super) quotas: BTreeMap<String, u64>,
    #[prost(message, optional)]
    pub(super) counters: Option<Counters>,
    /// The blocks that were being written when their rows were made, as they are at the end.
    #[prost(message, repeated)]
    pub(super) updates: Vec<SavedUpdate>,
}

#[derive(Clone, Message)]
pub(super) struct SavedUpdate {
    #[prost(uint32, tag = "1")]
    pub(super) row: u32,
    #[prost(uint64)]
    pub(super) committed: u64,
    #[prost(uint64)]
    pub(super) writing: u64,
}

#[derive(Clone, Message)]
pub(super) struct SavedNamespace {
    #[prost(bytes = "vec", tag = "1")]
    pub(super) digest: Vec<u8>,
    #[prost(string)]
    pub(super) model: String,
    #[prost(uint32)]
    pub(super) block_tokens: u32,
    #[prost(uint32, repeated)]
    pub(super) shard_bytes: Vec<u32>,
    #[prost(bool)]
    pub(super) is_cleared: bool,
}

#[derive(Clone, Message)]
pub(super) struct SavedLease {
    #[prost(fixed64, tag = "1")]
    pub(super) client: u64,
    #[prost(uint64)]
    pub(super) id: u64,
    #[prost(bool)]
    pub(super) is_store: bool,
    #[prost(uint32)]
    pub(super) shard: u32,
    #[prost(bool)]
    pub(super) is_sparse: bool,
    #[prost(uint32, repeated)]
    pub(super) blocks: Vec<u32>,
    #[prost(uint32, optional)]
    pub(super) gpu: Option<u32>,
    /// For each block, an index into `USES`.
    #[prost(uint32, repeated)]
    pub(super) uses: Vec<u32>,
}

#[derive(Clone, Message)]
pub(super) struct SavedGpu {
    /// For each replica: its block, its shard, whether it is ready, its references, and its slot.
    #[prost(uint32, repeated, tag = "1")]
    pub(super) replicas: Vec<u32>,
    #[prost(uint64, repeated)]
    pub(super) last_used: Vec<u64>,
    #[prost(uint64)]
    pub(super) loaded_bytes: u64,
    #[prost(uint64)]
    pub(super) promoted_bytes: u64,
    #[prost(uint64)]
    pub(super) demoted_shards: u64,
}

#[derive(Clone, Message)]
pub(super) struct SavedPin {
    #[prost(bytes = "vec", tag = "1")]
    pub(super) name: Vec<u8>,
    #[prost(uint32, repeated)]
    pub(super) blocks: Vec<u32>,
    #[prost(uint64)]
    pub(super) milliseconds_left: u64,
    /// The size of `blocks` with their prefixes. Zero means that `blocks` lists those too.
    #[prost(uint64)]
    pub(super) bytes: u64,
}

/// A snapshot that is being made.
#[derive(Debug)]
pub struct Export {
    next_id: usize,
    /// The row of each block and of each namespace, by id.
    rows: Vec<u32>,
    namespace_rows: Vec<u32>,
    /// The columns so far. Until they are taken, `parents` has ids instead of rows.
    columns: Snapshot,
    keys: Vec<u8>,
    being_written: Vec<BlockId>,
}

impl Export {
    /// Takes the exported blocks, for [`Cache::restore_blocks`]. This takes long, but needs no lock.
    pub fn take_blocks(&mut self) -> Snapshot {
        let mut saved = std::mem::take(&mut self.columns);
        for parent in saved.parents.iter_mut().filter(|parent| **parent > 0) {
            *parent = self.rows[*parent as usize - 1] + 1;
        }
        Snapshot { keys: std::mem::take(&mut self.keys).into(), ..saved }
    }
}

/// The format stores a staged block's key under this mask. Applying it again restores the key.
pub(super) fn mask_if(is_staged: bool, key: &Key) -> Key {
    const MASK: &Key = b"a block passing through the pool";
    if is_staged { std::array::from_fn(|at| key[at] ^ MASK[at]) } else { *key }
}

fn write_slot(slot: &Slot, words: &mut Vec<u32>) {
    words.push(slot.len() as u32);
    words.extend(slot.iter().flat_map(|extent| [extent.segment, extent.offset, extent.len]));
}

impl Cache {
    /// Keeps blocks from being removed until [`Self::thaw`], and starts to export them. Meanwhile
    /// the caller must begin no store and no fill. None may be filling, and no segment closed.
    pub fn freeze(&mut self) -> Export {
        self.is_frozen = true;
        let mut namespace_rows = vec![0; crate::NAMESPACES_MAX + 1];
        for ((id, _), row) in self.namespaces.iter().zip(0..) {
            namespace_rows[usize::from(id)] = row;
        }
        Export {
            next_id: 0,
            rows: vec![0; self.index.id_limit()],
            namespace_rows,
            columns: Snapshot { namespaces: self.saved_namespaces(), ..Snapshot::default() },
            keys: Vec::with_capacity(self.index.len() * KEY_BYTES),
            being_written: Vec::new(),
        }
    }

    pub fn thaw(&mut self) {
        self.is_frozen = false;
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// Exports a few more blocks, and returns whether any are left.
    pub fn export_blocks(&self, export: &mut Export) -> bool {
        let ids = export.next_id..export.rows.len().min(export.next_id + 4 * STEP_BLOCKS);
        let saved = &mut export.columns;
        export.next_id = ids.end;
        for id in ids.map(|id| id as BlockId) {
            let Some(block) = self.index.try_get(id) else { continue };
            let staged = block.is_staged.then(|| self.staging.get(id)).flatten();
            let direction = staged.map_or(0, |staged| match staged.direction {
                Direction::FromTier => STAGED_FROM_TIER,
                Direction::ToTier => STAGED_TO_TIER,
            });
            let is_hidden = self.index.is_hidden(id);
            let is_cleared = is_hidden && !block.is_hidden && !block.is_staged;
            let flags = u32::from(block.is_sparse) * SPARSE
                + u32::from(is_hidden) * HIDDEN
                + u32::from(is_cleared) * CLEARED;
            export.rows[id as usize] = saved.flags.len() as u32;
            export.keys.extend_from_slice(&mask_if(block.is_staged, &block.key));
            export.being_written.extend(Some(id).filter(|_| block.writing.len() > 0));
            saved.parents.push(block.parent.map_or(0, |parent| parent + 1));
            saved.namespace_rows.push(export.namespace_rows[usize::from(block.namespace)]);
            saved.flags.push(flags + direction);
            saved.committed.push(block.committed.0);
            saved.writing.push(block.writing.0);
            saved.last_used.push(block.last_used);
            block.slots.iter().for_each(|slot| write_slot(slot, &mut saved.slots));
        }
        export.next_id < export.rows.len()
    }

    /// Ends an export. The snapshot has the blocks too, unless they have been taken.
    pub fn snapshot(&self, mut export: Export, now: Duration) -> Snapshot {
        while self.export_blocks(&mut export) {}
        let mut saved = Snapshot { namespaces: self.saved_namespaces(), ..export.take_blocks() };
        let row = |id: &BlockId| export.rows[*id as usize];
        saved.updates.extend(export.being_written.iter().map(|id| {
            let block = self.index.get(*id);
            SavedUpdate { row: row(id), committed: block.committed.0, writing: block.writing.0 }
        }));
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
            bytes: pin.bytes,
        }));
        let (last_lease, quotas) = (self.leases.last_id, self.quotas.clone());
        Snapshot { last_lease, quotas, counters: Some(self.counters), ..saved }
    }

    fn saved_namespaces(&self) -> Vec<SavedNamespace> {
        let save = |id, Namespace { digest, model, block_tokens, shard_bytes, .. }| {
            let (digest, model) = (digest.to_vec(), model.to_string());
            let is_cleared = !self.namespaces.is_listed(id);
            SavedNamespace { digest, model, block_tokens, shard_bytes, is_cleared }
        };
        self.namespaces.iter().map(|(id, usage)| save(id, usage.namespace.clone())).collect()
    }
}
