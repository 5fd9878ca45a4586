//! Says where a block resides: in the pool, in the staging area, or in a lower tier.

use super::Cache;
use crate::ids::{BlockId, TierId};
use crate::listing::{Listing, TierSet};
use crate::{Key, Namespace};

/// The nearest place from which a load can get a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Pool,
    Staging,
    /// The daemon is reading it from a lower tier, into the pool or the staging area.
    Arriving,
    /// The listings of these lower tiers have it.
    Tiers(TierSet),
    /// It is nowhere on this host. A tier that other hosts share has no listing, and may have it.
    Unknown,
}

impl Cache {
    /// The record of what a lower tier has. The caller keeps it up to date.
    pub fn listing_mut(&mut self, tier: TierId) -> &mut Listing {
        self.listings.resize_with(self.listings.len().max(tier + 1), Listing::default);
        &mut self.listings[tier]
    }

    /// Of the lower tiers, only those in `tiers` count.
    pub fn locate(&self, namespace: &Namespace, key: &Key, tiers: TierSet) -> Location {
        self.locate_in_memory(key).unwrap_or_else(|| match self.tiers_with(namespace, key, tiers) {
            TierSet::NONE => Location::Unknown,
            found => Location::Tiers(found),
        })
    }

    /// Those of `tiers` whose listings have the block, whether or not the pool has it too.
    pub fn tiers_with(&self, namespace: &Namespace, key: &Key, tiers: TierSet) -> TierSet {
        let listings = self.listings.iter().enumerate().filter(|&(tier, _)| tiers.contains(tier));
        let found = listings.filter(|(_, listing)| listing.contains(namespace.fingerprint(key)));
        found.map(|(tier, _)| tier).collect()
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

    /// Returns `None` if a load of the block would need a new read from a lower tier.
    pub(super) fn locate_in_memory(&self, key: &Key) -> Option<Location> {
        let state = |id: Option<BlockId>, if_complete| match self.index.get(id?) {
            block if block.is_complete() => Some(if_complete),
            block => block.is_filling.then_some(Location::Arriving),
        };
        state(self.index.find(key), Location::Pool)
            .or_else(|| state(self.find_staged(key), Location::Staging))
    }
}
