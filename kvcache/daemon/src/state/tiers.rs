//! The tiers below DRAM, fastest first.

use std::path::Path;
use std::time::Instant;

use kvcache_core::{ByteSize, Key, Namespace, TierSet};
use kvcache_tier::Settings;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::lower_tier::LowerTier;
use crate::pool::memory_limit;

#[derive(Debug, Default)]
pub(crate) struct Tiers {
    tiers: Vec<LowerTier>,
    /// This is notified when a read or a write has ended, so that a waiting job may now get a
    /// grant.
    pub progress: Notify,
    /// This is notified for as long as a tier is hung, so that reads stop waiting for it.
    pub hung: Notify,
    /// When a lookup last hit, which means that a load is about to start.
    pub last_hit: Mutex<Option<Instant>>,
    activity: watch::Sender<Activity>,
}

#[derive(Debug, Default)]
struct Activity {
    is_paused: bool,
    transfers: usize,
}

/// Shows that a read or a write is using the pool's memory, which a takeover must wait for.
pub(crate) struct TransferGuard(watch::Sender<Activity>);

impl Drop for TransferGuard {
    fn drop(&mut self) {
        self.0.send_modify(|activity| activity.transfers -= 1);
    }
}

impl Tiers {
    /// In a takeover, `previous` has the old daemon's tiers.
    pub fn new(
        settings: Vec<Settings>,
        previous: &[Settings],
        pool: ByteSize,
    ) -> Result<Self, kvcache_tier::Error> {
        let has_remote = settings.iter().any(|tier| tier.as_remote().is_some());
        let limits = memory_limit::for_tiers(Path::new("/"), pool, has_remote);
        let create = |(id, settings)| {
            kvcache_tier::create_within(&settings, previous, limits)
                .map(|backend| LowerTier::new(id, settings, backend))
        };
        let tiers = settings.into_iter().enumerate().map(create).collect::<Result<_, _>>()?;
        Ok(Self { tiers, ..Self::default() })
    }

    pub fn iter(&self) -> std::slice::Iter<'_, LowerTier> {
        self.tiers.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.tiers.is_empty()
    }

    pub fn shared(&self) -> impl Iterator<Item = &LowerTier> {
        self.iter().filter(|tier| tier.is_shared())
    }

    pub fn local(&self) -> impl Iterator<Item = &LowerTier> {
        self.iter().filter(|tier| !tier.is_shared())
    }

    pub fn readable(&self) -> TierSet {
        self.iter().filter(|tier| tier.can_read()).map(|tier| tier.id).collect()
    }

    /// The first tier that is still being opened, whose blocks are thus not known yet.
    pub fn opening(&self) -> Option<&LowerTier> {
        self.iter().find(|tier| tier.is_opening())
    }

    /// Says for each key whether some shared tier has it.
    pub async fn shared_contain(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool> {
        let mut found = vec![false; keys.len()];
        for tier in self.iter() {
            if tier.is_shared() && tier.can_read() {
                let answers = tier.backend.contains(namespace, keys).await;
                found.iter_mut().zip(answers).for_each(|(found, answer)| *found |= answer);
            }
        }
        found
    }

    /// Gives a chain to the tiers that pack blocks, before its keys from `from` on are asked for.
    pub fn note_chain(&self, namespace: &Namespace, keys: &[Key], from: usize) {
        for packing in self.iter().filter_map(|tier| tier.backend.packing()) {
            packing.note_chain(namespace, keys, from);
        }
    }

    /// Has the blocks that wait for more of their pack written now.
    pub fn hurry_writes(&self) {
        for tier in self.iter().filter(|tier| tier.backend.packing().is_some()) {
            tier.write_hints.lock().is_urgent = true;
            tier.wake_writer.notify_one();
        }
    }

    pub fn begin_transfer(&self) -> TransferGuard {
        self.activity.send_modify(|activity| activity.transfers += 1);
        TransferGuard(self.activity.clone())
    }

    /// Stops new transfers from starting, and returns when those in progress have ended.
    pub async fn pause(&self) {
        self.activity.send_modify(|activity| activity.is_paused = true);
        let _ = self.activity.subscribe().wait_for(|activity| activity.transfers == 0).await;
    }

    pub fn resume(&self) {
        self.activity.send_modify(|activity| activity.is_paused = false);
    }

    pub fn is_paused(&self) -> bool {
        self.activity.borrow().is_paused
    }
}
