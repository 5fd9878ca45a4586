//! Says where a block resides: in the pool, in the staging area, or in a lower tier.

use super::Cache;
use crate::ids::{BlockId, TierId};
use crate::listing::{Listing, TierSet};
use crate::{Key, Namespace};

impl Cache {
    /// The record of what a lower tier has. The caller keeps it up to date.
    pub fn listing_mut(&mut self, tier: TierId) -> &mut Listing {
        self.listings.resize_with(self.listings.len().max(tier + 1), Listing::default);
        &mut self.listings[tier]
    }

    /// Those of `tiers` whose listings have the block, whether or not the pool has it too.
    pub fn tiers_with(&self, namespace: &Namespace, key: &Key, tiers: TierSet) -> TierSet {
        let (fingerprint, mut found) = (namespace.fingerprint(key), TierSet::NONE);
        for (tier, listing) in self.listings.iter().enumerate() {
            if tiers.contains(tier) && listing.contains(fingerprint) {
                found = found.with(tier);
            }
        }
        found
    }

    /// Whether a load needs no new read for the block: the pool or the staging area has it, or it
    /// is being read into one of them.
    pub fn is_in_memory(&self, key: &Key) -> bool {
        let is_ready = |id| self.index.get(id).is_complete() || self.index.get(id).is_filling;
        self.index.find(key).is_some_and(is_ready) || self.find_staged(key).is_some_and(is_ready)
    }

    /// Whether the block is in memory or in one of `tiers`. If not, a tier that other hosts share
    /// may still have it, since such a tier has no listing.
    pub fn is_on_host(&self, namespace: &Namespace, key: &Key, tiers: TierSet) -> bool {
        self.tiers_with(namespace, key, tiers) != TierSet::NONE || self.is_in_memory(key)
    }

    /// Whether the block is a hit in the pool. A staged block does not count.
    pub fn has(&self, key: &Key) -> bool {
        self.hit(key).is_some()
    }

    /// Whether the block is being read into the pool. A staged block does not count.
    pub fn is_filling(&self, key: &Key) -> bool {
        self.index.find(key).is_some_and(|id| self.index.get(id).is_filling)
    }

    /// Whether the pool has the block, but with a shard that is not committed yet.
    pub fn is_incomplete(&self, key: &Key) -> bool {
        self.index.find(key).is_some_and(|id| !self.index.get(id).is_complete())
    }

    /// Whether the block has slots in the pool or the staging area, whatever they hold so far.
    pub fn has_slots(&self, key: &Key) -> bool {
        self.index.find(key).or_else(|| self.find_staged(key)).is_some()
    }

    pub(super) fn hit(&self, key: &Key) -> Option<BlockId> {
        self.index.find(key).filter(|&id| self.index.get(id).is_complete())
    }
}
