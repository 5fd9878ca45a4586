//! Blocks that only pass through the pool, on their way to or from a lower tier.
//!
//! This is how a prefix larger than the pool, or one that the policy declines, is stored and loaded.
//! Each is a sparse block under a key of its own, so the index's chains stay whole, and leases
//! guard it like any other.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::Cache;
use crate::eviction::{NodeId, Score};
use crate::index::{BlockId, Shards};
use crate::lease::{Access, Lease};
use crate::{ClientId, Error, Grant, Key, Namespace};

/// How long one waits for the ranks that have yet to write or read it.
const LIFETIME: Duration = Duration::from_secs(2);
const WINDOW_BYTES_MAX: u64 = 1 << 30;
const WINDOW_BLOCKS_MAX: u64 = 4096;

/// Each has a window of its own, so that writes never keep a load waiting for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Up,
    Down,
}

/// Applied twice, it gives the key back.
pub(super) fn transit_key(key: &Key) -> Key {
    const MASK: &Key = b"a block passing through the pool";
    std::array::from_fn(|at| key[at] ^ MASK[at])
}

#[derive(Debug)]
struct Passing {
    way: Way,
    parent: Option<Key>,
    expires: Duration,
    loaded: Shards,
}

/// It has a hold on each of its blocks.
#[derive(Debug, Default)]
pub(super) struct Transit {
    blocks: HashMap<BlockId, Passing>,
    /// Oldest first.
    order: VecDeque<BlockId>,
    bytes: [u64; 2],
    counts: [u64; 2],
}

impl Transit {
    pub fn has(&self, id: BlockId) -> bool {
        self.way_of(id).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn way_of(&self, id: BlockId) -> Option<Way> {
        self.blocks.get(&id).map(|passing| passing.way)
    }

    pub fn parent_of(&self, id: BlockId) -> Option<Key> {
        self.blocks.get(&id)?.parent
    }

    pub fn renew(&mut self, id: BlockId, now: Duration) {
        self.blocks.entry(id).and_modify(|passing| passing.expires = now + LIFETIME);
    }
}

impl Cache {
    /// Leases one shard of the leading `keys` that are in transit, for reading.
    pub fn begin_transit_load(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        let own = |&id: &BlockId| Some(self.index.get(id).namespace) == known;
        let keys = keys.iter().take(self.transit.order.len());
        let blocks: Vec<_> =
            keys.map_while(|key| self.hit(&transit_key(key)).filter(own)).collect();
        for &id in &blocks {
            self.index.hold(id);
            self.transit.blocks.entry(id).and_modify(|passing| passing.loaded.insert(shard));
        }
        let lease = Lease::sparse(Access::Load, blocks, shard);
        Ok(lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default())
    }

    /// Leases one shard of a run of `keys`, for writing blocks that only lower tiers will keep. It
    /// skips those that need no copy, or that `is_below`. `parent` is the block before a chain's.
    pub fn begin_transit_store(
        &mut self,
        client: ClientId,
        (namespace, shard): (&Namespace, usize),
        (parent, keys): (Option<&Key>, &[Key]),
        is_below: impl Fn(&Key) -> bool,
        now: Duration,
    ) -> Result<Grant, Error> {
        self.check_store(client, namespace, shard)?;
        self.make_way(Way::Down, namespace, keys.len(), now);
        let (mut skipped, mut blocks) = (0, Vec::new());
        for (at, key) in keys.iter().enumerate() {
            let found = [self.index.find(key), self.index.find(&transit_key(key))];
            let mut found = found.into_iter().flatten().map(|id| (id, self.index.get(id)));
            let has_shard = (found.clone())
                .any(|(_, block)| block.committed.contains(shard) || block.writing.contains(shard));
            let joinable = found.find(|(_, block)| block.is_sparse).map(|(id, _)| id);
            let id = match joinable {
                _ if has_shard || is_below(key) => {
                    if !blocks.is_empty() {
                        break;
                    }
                    skipped += 1;
                    continue;
                }
                Some(id) => self.join_block(id, namespace, shard, None),
                None => {
                    let parent = parent.map(|first| at.checked_sub(1).map_or(*first, |i| keys[i]));
                    self.create_in_transit(Way::Down, key, parent, namespace, now)
                }
            };
            let Some(id) = id else { break };
            self.index.get_mut(id).writing.insert(shard);
            self.transit.renew(id, now);
            blocks.push(id);
        }
        let lease = Lease::sparse(Access::Store, blocks, shard);
        let grant = lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default();
        Ok(Grant { skipped, ..grant })
    }

    /// How many blocks may be in transit each way. None if one is larger than the pool.
    pub fn window_blocks(&self, namespace: &Namespace) -> usize {
        let blocks =
            (self.window_bytes() / namespace.block_footprint()).clamp(1, WINDOW_BLOCKS_MAX);
        if self.can_hold(namespace) { blocks as usize } else { 0 }
    }

    /// Another rank has sent its shard that way, so this one must follow.
    pub(super) fn is_on_its_way_down(&self, key: &Key) -> bool {
        let is_partial = |id| !self.index.get(id).is_complete();
        self.transit.counts[Way::Down as usize] > 0
            && self.index.find(&transit_key(key)).is_some_and(is_partial)
    }

    /// Returns it with a hold for the caller.
    pub(super) fn create_in_transit(
        &mut self,
        way: Way,
        key: &Key,
        parent: Option<Key>,
        namespace: &Namespace,
        now: Duration,
    ) -> Option<BlockId> {
        if !self.has_window_for(way, namespace, 1) {
            return None;
        }
        let (key, node) = (transit_key(key), NodeId::default());
        let id = self.create_block_past_quota(key, namespace, None, node, Score::MAX)?;
        self.index.mark_sparse(id);
        self.enter_transit(id, way, parent, now);
        Some(id)
    }

    pub(super) fn enter_transit(
        &mut self,
        id: BlockId,
        way: Way,
        parent: Option<Key>,
        now: Duration,
    ) {
        self.index.hold(id);
        let passing = Passing { way, parent, expires: now + LIFETIME, loaded: Shards::default() };
        self.transit.blocks.insert(id, passing);
        self.transit.order.push_back(id);
        self.transit.bytes[way as usize] += self.footprint_of(&[id]);
        self.transit.counts[way as usize] += 1;
    }

    /// Drops blocks that have passed, until `blocks` more fit. Those that were loaded stay for as
    /// long as they can, since ranks that have the same shard load it one after another.
    pub(super) fn make_way(
        &mut self,
        way: Way,
        namespace: &Namespace,
        blocks: usize,
        now: Duration,
    ) {
        self.hints.expire(&mut self.index, now);
        let is_short = |cache: &Self| {
            let bytes = namespace.block_footprint().saturating_mul(blocks as u64);
            !cache.has_window_for(way, namespace, blocks) || cache.allocator.free_bytes() < bytes
        };
        self.drop_from_transit(now, |cache| blocks > 0 && is_short(cache));
    }

    pub(super) fn sweep_transit(&mut self, now: Duration) {
        self.drop_from_transit(now, |_| false);
    }

    fn drop_from_transit(&mut self, now: Duration, needs_room: impl Fn(&Self) -> bool) {
        let mut order = std::mem::take(&mut self.transit.order);
        order.retain(|&id| {
            let (block, passing) = (self.index.get(id), &self.transit.blocks[&id]);
            let (way, is_loaded) = (passing.way, passing.loaded.len() == block.slots.len());
            let has_passed = match way {
                Way::Down => block.is_complete(),
                Way::Up => !block.is_complete() || (is_loaded && needs_room(self)),
            };
            if block.holds() > 1 || !(has_passed || block.is_hidden || passing.expires <= now) {
                return true;
            }
            self.transit.bytes[way as usize] -= self.footprint_of(&[id]);
            self.transit.counts[way as usize] -= 1;
            self.remove_held(id);
            self.transit.blocks.remove(&id);
            false
        });
        self.transit.order = order;
    }

    fn has_window_for(&self, way: Way, namespace: &Namespace, blocks: usize) -> bool {
        let (count, bytes) = (self.transit.counts[way as usize], self.transit.bytes[way as usize]);
        let more = namespace.block_footprint().saturating_mul(blocks as u64);
        count == 0
            || (count + blocks as u64 <= WINDOW_BLOCKS_MAX
                && bytes.saturating_add(more) <= self.window_bytes())
    }

    fn window_bytes(&self) -> u64 {
        (self.pool_bytes() / 4).min(WINDOW_BYTES_MAX)
    }
}
