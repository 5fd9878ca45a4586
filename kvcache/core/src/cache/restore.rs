//! Fills a new cache from the [snapshot](super::snapshot) of one with the same segments and GPUs.
//!
//! Each step returns `None` if the snapshot does not fit, after which the cache must not be used.

use std::time::Duration;

use super::Cache;
use super::pins::Pin;
use super::snapshot::{
    CLEARED, HIDDEN, SPARSE, STAGED_FROM_TIER, STAGED_TO_TIER, SavedGpu, SavedNamespace, Snapshot,
    USES, mask_if,
};
use crate::allocator::Slot;
use crate::hbm::{HbmUsage, Replica};
use crate::ids::{BlockId, NamespaceId};
use crate::index::{Block, Shards};
use crate::lease::{Access, Lease};
use crate::staging::Direction;
use crate::{Extent, KEY_BYTES, NAMESPACES_MAX, Namespace};

fn read_slot(words: &mut impl Iterator<Item = u32>) -> Option<Slot> {
    let count = words.next()?;
    let mut extent =
        || Some(Extent { segment: words.next()?, offset: words.next()?, len: words.next()? });
    // One extent is the usual case, and collecting it would be several times slower.
    if count == 1 { Some(Slot::from([extent()?])) } else { (0..count).map(|_| extent()).collect() }
}

impl Cache {
    /// Restores all but the blocks. Call it after [`Self::restore_blocks`].
    pub fn restore(&mut self, saved: Snapshot, now: Duration) -> Option<()> {
        let count = self.index.len() as BlockId;
        (saved.namespaces.len() == self.namespaces.iter().count()).then_some(())?;
        for (id, namespace) in (0..).zip(&saved.namespaces) {
            match namespace.is_cleared {
                true => self.index.hide_namespace(id),
                false => self.namespaces.list(id),
            }
        }
        for update in saved.updates {
            let block = (update.row < count).then(|| self.index.get_mut(update.row))?;
            (block.committed, block.writing) = (Shards(update.committed), Shards(update.writing));
        }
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
            let bytes = if pin.bytes > 0 { pin.bytes } else { self.footprint_of(&pin.blocks) };
            self.add_pin(pin.name.try_into().ok()?, Pin { blocks: pin.blocks, bytes, expires });
        }
        (self.leases.last_id, self.quotas) = (saved.last_lease, saved.quotas);
        self.counters = saved.counters?;
        Some(())
    }

    /// Gives each block and each namespace its row as its id.
    pub fn restore_blocks(&mut self, saved: &Snapshot, now: Duration) -> Option<()> {
        let namespace = |saved: &SavedNamespace| {
            let SavedNamespace { digest, model, block_tokens, shard_bytes, .. } = saved.clone();
            let (digest, shard_nodes) = (digest.try_into().ok()?, Vec::new());
            let model = model.as_str().into();
            let namespace = Namespace { digest, model, block_tokens, shard_bytes, shard_nodes };
            namespace.validate().is_ok().then_some(namespace)
        };
        let namespaces: Vec<_> = saved.namespaces.iter().map(namespace).collect::<Option<_>>()?;
        let keys = saved.keys.as_chunks::<KEY_BYTES>().0;
        let has_parents = saved.parents.iter().all(|&parent| parent as usize <= keys.len());
        (has_parents && namespaces.len() <= NAMESPACES_MAX).then_some(())?;
        namespaces.iter().for_each(|own| _ = self.namespaces.insert_unlisted(own.clone()));
        self.index.reserve(keys.len());
        let (mut words, mut used) = (saved.slots.iter().copied(), Vec::with_capacity(keys.len()));
        for (row, key) in keys.iter().enumerate() {
            let namespace_row = *saved.namespace_rows.get(row)?;
            let namespace = namespaces.get(namespace_row as usize)?;
            let (shards, parent) = (namespace.shard_bytes.len(), saved.parents.get(row)?);
            let (flags, footprint) = (*saved.flags.get(row)?, namespace.block_footprint());
            let is_staged = flags & (STAGED_FROM_TIER | STAGED_TO_TIER) != 0;
            let (key, namespace) = (mask_if(is_staged, key), namespace_row as NamespaceId);
            self.namespaces.count_block(namespace);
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
            if flags & (HIDDEN | CLEARED) == HIDDEN {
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
            self.index.add_ref(parent);
        }
        (0..keys.len() as BlockId).for_each(|id| self.index.release(id));
        used.sort_unstable_by_key(|extent: &Extent| extent.address());
        self.allocator.occupy(&used)?;
        // The history knows none of these blocks, so the learned order would take them first.
        self.scorer.fall_back_to_lru();
        Some(())
    }
}
