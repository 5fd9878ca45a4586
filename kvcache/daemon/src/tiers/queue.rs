//! The blocks that wait to be written to one tier, parents first.
//!
//! They are held in the pool while the tier keeps up. Once it falls behind they are let go, and are
//! written only if they are still there when their turn comes.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use kvcache_core::{Cache, Hold, Key};

const HOLD_FOR: Duration = Duration::from_secs(5);
const BLOCKS_MAX: u64 = 1 << 20;

#[derive(Debug)]
struct Waiting {
    key: Key,
    hold: Hold,
    bytes: u64,
    since: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// These come first.
    unheld: VecDeque<Key>,
    held: VecDeque<Waiting>,
    pub held_bytes: u64,
    /// Those that the writer has taken, and has yet to finish.
    in_flight: u64,
    /// All of the above, so that no block waits twice.
    members: HashSet<Key>,
}

impl Queue {
    pub fn len(&self) -> u64 {
        (self.unheld.len() + self.held.len()) as u64 + self.in_flight
    }

    pub fn has(&self, key: &Key) -> bool {
        self.members.contains(key)
    }

    pub fn is_behind(&self) -> bool {
        !self.unheld.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.unheld.iter().copied().chain(self.held.iter().map(|waiting| waiting.key))
    }

    /// Returns how many it had no room for.
    pub fn extend(&mut self, cache: &mut Cache, keys: &[Key]) -> u64 {
        let room = BLOCKS_MAX.saturating_sub(self.len()) as usize;
        let (taken, left) = keys.split_at(room.min(keys.len()));
        let since = Instant::now();
        for &key in taken {
            if !self.members.insert(key) {
                continue;
            }
            if self.is_behind() {
                self.unheld.push_back(key);
            } else if let Some(waiting) = self.hold(cache, key, since) {
                self.held.push_back(waiting);
            }
        }
        left.len() as u64
    }

    /// These go next, even those that also wait further back.
    pub fn put_first(&mut self, cache: &mut Cache, keys: &[Key]) {
        let since = Instant::now();
        for &key in keys.iter().rev() {
            self.members.insert(key);
            if self.is_behind() {
                self.unheld.push_front(key);
            } else if let Some(waiting) = self.hold(cache, key, since) {
                self.held.push_front(waiting);
            }
        }
    }

    /// For blocks whose write has failed.
    pub fn put_back(&mut self, cache: &mut Cache, keys: &[Key]) {
        self.lapse(cache, true);
        self.members.extend(keys);
        keys.iter().rev().for_each(|&key| self.unheld.push_front(key));
    }

    /// The next block, and a hold on it unless it has left the pool. Pass it to [`Self::finish`].
    pub fn pop(&mut self, cache: &mut Cache) -> Option<(Key, Option<Hold>)> {
        let next = match self.unheld.pop_front() {
            Some(key) => (key, cache.hold(&key)),
            None => {
                let Waiting { key, hold, bytes, .. } = self.held.pop_front()?;
                self.held_bytes -= bytes;
                (key, Some(hold))
            }
        };
        self.in_flight += 1;
        Some(next)
    }

    pub fn finish(&mut self, key: &Key) {
        self.in_flight -= 1;
        self.members.remove(key);
    }

    fn hold(&mut self, cache: &mut Cache, key: Key, since: Instant) -> Option<Waiting> {
        let Some(hold) = cache.hold(&key) else {
            self.members.remove(&key);
            return None;
        };
        let bytes = cache.footprint(&hold);
        self.held_bytes += bytes;
        Some(Waiting { key, hold, bytes, since })
    }

    /// Lets go of all blocks if the first has waited too long, or the tier `is_down`.
    pub fn lapse(&mut self, cache: &mut Cache, is_down: bool) {
        if is_down || self.held.front().is_some_and(|first| first.since.elapsed() > HOLD_FOR) {
            for Waiting { key, hold, .. } in self.held.drain(..) {
                cache.release(hold);
                self.unheld.push_back(key);
            }
            self.held_bytes = 0;
        }
    }
}
