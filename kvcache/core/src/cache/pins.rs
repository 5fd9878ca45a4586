//! Pins keep a prefix from eviction until they expire.

use std::time::Duration;

use super::Cache;
use crate::ids::BlockId;
use crate::index::Index;
use crate::{ByteSize, Error, Key, Namespace, PINS_MAX};

#[derive(Debug)]
pub(super) struct Pin {
    /// The pin has a reference to each of these, which keeps its prefix too.
    pub blocks: Vec<BlockId>,
    pub bytes: u64,
    pub expires: Duration,
}

/// A pin, with all the blocks that it keeps.
#[derive(Debug)]
pub struct PinnedPrefix {
    pub name: Key,
    pub expires: Duration,
    /// The keys in each namespace, in the prompt's order.
    pub parts: Vec<(Namespace, Vec<Key>)>,
}

impl Pin {
    fn end(self, index: &mut Index) {
        self.blocks.into_iter().for_each(|id| index.release(id));
    }
}

impl Cache {
    /// Keeps those of `keys` that are hits until `expires`, and returns how many. It replaces any
    /// pin with the same last key, so a time in the past ends that pin.
    pub fn pin(&mut self, keys: &[Key], expires: Duration, now: Duration) -> Result<usize, Error> {
        keys.last().map_or(Ok(0), |name| self.pin_as(name, keys, expires, now))
    }

    /// Like [`Self::pin`], for a pin whose last key need not be among `keys`.
    pub fn pin_as(
        &mut self,
        name: &Key,
        keys: &[Key],
        expires: Duration,
        now: Duration,
    ) -> Result<usize, Error> {
        self.expire_pins(now);
        let wanted = if expires > now { keys } else { &[] };
        let blocks: Vec<_> = wanted.iter().filter_map(|key| self.hit(key)).collect();
        // A reference keeps a block's whole prefix, so all of it must count toward the limit.
        let follows = |(at, &id): (usize, &BlockId)| {
            self.index.get(id).parent.is_none_or(|parent| blocks[..at].last() == Some(&parent))
        };
        if !blocks.iter().enumerate().all(follows) {
            return Err(Error::BrokenChain);
        }
        let earlier = self.pins.get(name).map(|pin| pin.bytes);
        let bytes = self.footprint_of(&blocks);
        let wanted = self.pinned_bytes() - earlier.unwrap_or(0) + bytes;
        let limit = self.pool_bytes() / 2;
        if bytes > 0 && wanted > limit {
            return Err(Error::PinsTooLarge { wanted: ByteSize(wanted), limit: ByteSize(limit) });
        }
        if bytes > 0 && earlier.is_none() && self.pins.len() >= PINS_MAX {
            return Err(Error::TooManyPins);
        }
        let count = blocks.len();
        self.pins.remove(name).into_iter().for_each(|pin| pin.end(&mut self.index));
        if count > 0 {
            let has_pinned_child = |at: usize| {
                blocks.get(at + 1).is_some_and(|&next| self.index.get(next).parent.is_some())
            };
            let tips = (0..count).filter(|&at| !has_pinned_child(at)).map(|at| blocks[at]);
            self.add_pin(*name, Pin { blocks: tips.collect(), bytes, expires });
        }
        Ok(count)
    }

    pub fn pin_names(&self) -> Vec<Key> {
        self.pins.keys().copied().collect()
    }

    pub fn pinned_prefix(&self, name: &Key) -> Option<PinnedPrefix> {
        let (pin, mut parts) = (self.pins.get(name)?, Vec::<(Namespace, Vec<Key>)>::new());
        for (at, &tip) in pin.blocks.iter().enumerate() {
            // A pin that an earlier release handed over lists every block of a chain.
            if pin.blocks.get(at + 1).is_some_and(|&next| self.index.get(next).parent == Some(tip))
            {
                continue;
            }
            let namespace = self.namespaces.get(self.index.get(tip).namespace);
            let keys = self.index.run(tip, usize::MAX).into_iter().map(|id| self.index.get(id).key);
            match parts.last_mut() {
                Some((last, own)) if last.digest == namespace.digest => own.extend(keys),
                _ => parts.push((namespace.clone(), keys.collect())),
            }
        }
        Some(PinnedPrefix { name: *name, expires: pin.expires, parts })
    }

    /// A block counts once for each pin that has it.
    pub fn pinned_bytes(&self) -> u64 {
        self.pins.values().map(|pin| pin.bytes).sum()
    }

    pub(super) fn add_pin(&mut self, name: Key, pin: Pin) {
        pin.blocks.iter().for_each(|&id| self.index.add_ref(id));
        self.pins.insert(name, pin);
    }

    pub(super) fn expire_pins(&mut self, now: Duration) {
        let expired = self.pins.extract_if(|_, pin| pin.expires <= now);
        expired.for_each(|(_, pin)| pin.end(&mut self.index));
    }

    pub(super) fn unpin_hidden(&mut self) {
        let is_hidden = |pin: &Pin| pin.blocks.iter().any(|&id| self.index.is_hidden(id));
        let ended: Vec<_> = self.pins.extract_if(|_, pin| is_hidden(pin)).collect();
        ended.into_iter().for_each(|(_, pin)| pin.end(&mut self.index));
    }

    pub(super) fn footprint_of(&self, blocks: &[BlockId]) -> u64 {
        let namespace = |&id| self.namespaces.get(self.index.get(id).namespace);
        blocks.iter().map(|id| namespace(id).block_footprint()).sum()
    }
}
