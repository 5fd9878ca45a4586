//! Allocates and leases the blocks of the [staging area](crate::staging).

use std::time::Duration;

use super::Cache;
use crate::eviction::Score;
use crate::ids::BlockId;
use crate::lease::{Access, Lease};
use crate::listing::TierSet;
use crate::staging::Direction;
use crate::{ClientId, Error, Grant, Key, Namespace};

const WINDOW_BYTES_MAX: u64 = 1 << 30;
const WINDOW_BLOCKS_MAX: u64 = 4096;

/// A request to store blocks that only lower tiers will keep.
#[derive(Clone, Copy, Debug)]
pub struct StagedStore<'a> {
    pub namespace: &'a Namespace,
    pub shard: usize,
    /// The key before `keys`, or the namespace's digest. It is `None` for sparse blocks.
    pub parent: Option<&'a Key>,
    pub keys: &'a [Key],
    /// A block that one of these tiers already has is skipped.
    pub tiers: TierSet,
}

impl Cache {
    /// Leases one shard of the leading `keys` that are staged, for reading.
    pub fn begin_staged_load(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        let is_ready = |&id: &BlockId| {
            let block = self.index.get(id);
            block.is_complete() && Some(block.namespace) == known
        };
        // Repeated keys must not make a lease larger than the staging area.
        let keys = keys.iter().take(self.staging.len());
        let blocks: Vec<_> = keys.map_while(|key| self.find_staged(key).filter(is_ready)).collect();
        for &id in &blocks {
            self.index.add_ref(id);
            self.staging.note_load(id, shard);
        }
        let lease = Lease::sparse(Access::Load, blocks, shard);
        Ok(lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default())
    }

    /// Skips the leading blocks that need no copy, and leases one shard of the next for writing.
    pub fn begin_staged_store(
        &mut self,
        client: ClientId,
        store: StagedStore,
        now: Duration,
    ) -> Result<Grant, Error> {
        let StagedStore { namespace, shard, parent, keys, tiers } = store;
        self.check_store(client, namespace, shard)?;
        self.make_staging_room(Direction::ToTier, namespace, keys.len(), now);
        let (mut skipped, mut blocks) = (0, Vec::new());
        for (at, key) in keys.iter().enumerate() {
            let found = [self.index.find(key), self.find_staged(key)];
            let mut found = found.into_iter().flatten().map(|id| (id, self.index.get(id)));
            let has_shard = (found.clone())
                .any(|(_, block)| block.committed.contains(shard) || block.writing.contains(shard));
            if has_shard || self.tiers_with(namespace, key, tiers) != TierSet::NONE {
                if !blocks.is_empty() {
                    break;
                }
                skipped += 1;
                continue;
            }
            let id = match found.find(|(_, block)| block.is_sparse) {
                Some((id, _)) => self.join_block(id, namespace, shard, None),
                None => {
                    let parent = parent.map(|first| at.checked_sub(1).map_or(*first, |i| keys[i]));
                    self.create_staged(Direction::ToTier, key, parent, namespace, now)
                }
            };
            let Some(id) = id else { break };
            self.evictions_left = usize::MAX;
            self.index.get_mut(id).writing.insert(shard);
            self.staging.renew(id, now);
            blocks.push(id);
        }
        let offsets = skipped as u32..(skipped + blocks.len()) as u32;
        let places = offsets.filter(|_| parent.is_none()).collect();
        let lease = Lease::sparse(Access::Store, blocks, shard);
        let grant = lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default();
        Ok(Grant { skipped, places, ..grant })
    }

    /// How many blocks may be staged in each direction. It is zero if one is larger than the pool.
    pub fn staging_window_blocks(&self, namespace: &Namespace) -> usize {
        let blocks =
            (self.window_bytes() / namespace.block_footprint()).clamp(1, WINDOW_BLOCKS_MAX);
        if self.fits_in_pool(namespace) { blocks as usize } else { 0 }
    }

    pub(super) fn find_staged(&self, key: &Key) -> Option<BlockId> {
        self.staging.find(key).filter(|&id| !self.index.is_hidden(id))
    }

    /// Whether another rank has staged its shard of this block, so that all ranks must do the same.
    pub(super) fn is_partly_staged(&self, key: &Key) -> bool {
        self.staging.window(Direction::ToTier).blocks > 0
            && self.find_staged(key).is_some_and(|id| !self.index.get(id).is_complete())
    }

    /// The caller gets a reference to the new block. Quotas do not apply to it.
    pub(super) fn create_staged(
        &mut self,
        direction: Direction,
        key: &Key,
        parent: Option<Key>,
        namespace: &Namespace,
        now: Duration,
    ) -> Option<BlockId> {
        if !self.window_has_room(direction, namespace, 1) {
            return None;
        }
        let mut block = self.allocate_block(*key, namespace, Score::MAX)?;
        block.is_staged = true;
        let id = self.index.insert_unlisted(block);
        self.index.mark_sparse(id);
        self.index.add_ref(id);
        self.staging.insert(id, *key, direction, parent, namespace.block_footprint(), now);
        self.staging.list(*key, id);
        Some(id)
    }

    /// Drops finished blocks until `blocks` more fit. Blocks that have been loaded stay for as long
    /// as there is room, since ranks that share a shard load it one after another.
    pub(super) fn make_staging_room(
        &mut self,
        direction: Direction,
        namespace: &Namespace,
        blocks: usize,
        now: Duration,
    ) {
        self.hints.expire(&mut self.index, now);
        let bytes = namespace.block_footprint().saturating_mul(blocks as u64);
        let is_short = |cache: &Self| {
            !cache.window_has_room(direction, namespace, blocks)
                || cache.allocator.free_bytes() < bytes
        };
        self.sweep_staging(now, |cache| blocks > 0 && is_short(cache));
    }

    /// Drops the staged blocks that nothing needs any more.
    pub(super) fn sweep_staging(&mut self, now: Duration, needs_room: impl Fn(&Self) -> bool) {
        let mut oldest_first = std::mem::take(&mut self.staging.oldest_first);
        oldest_first.retain(|&id| {
            let (block, Some(staged)) = (self.index.get(id), self.staging.get(id)) else {
                return false;
            };
            let is_loaded = staged.loaded.len() == block.slots.len();
            let is_finished = match staged.direction {
                Direction::ToTier => block.is_complete(),
                Direction::FromTier => !block.is_complete() || (is_loaded && needs_room(self)),
            };
            // The staging area has one reference. Any other is a lease's, a fill's or a write
            // queue's.
            let is_needed = !(is_finished || self.index.is_hidden(id) || staged.expires <= now);
            if block.ref_count() > 1 || is_needed {
                return true;
            }
            self.remove_block(id);
            self.staging.remove(id);
            false
        });
        self.staging.oldest_first = oldest_first;
    }

    fn window_has_room(&self, direction: Direction, namespace: &Namespace, blocks: usize) -> bool {
        let (window, blocks) = (self.staging.window(direction), blocks as u64);
        let bytes = window.bytes.saturating_add(namespace.block_footprint().saturating_mul(blocks));
        window.blocks == 0
            || (window.blocks + blocks <= WINDOW_BLOCKS_MAX && bytes <= self.window_bytes())
    }

    fn window_bytes(&self) -> u64 {
        (self.pool_bytes() / 4).min(WINDOW_BYTES_MAX)
    }
}
