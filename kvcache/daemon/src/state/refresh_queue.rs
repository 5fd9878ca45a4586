//! The prefixes that wait to be touched in a shared tier, each under the key of its last block.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvcache_core::{Key, Namespace};

const PREFIXES_MAX: usize = 4096;
/// A prefix that has waited this long is dropped, and is queued again by its next use.
const WAIT_MAX: Duration = Duration::from_secs(30);
/// Valkey records last uses in whole seconds, so a later touch must be more than a second later.
const RETOUCH_DELAY: Duration = Duration::from_millis(1100);

/// The sparse blocks that a hit needs, in one namespace.
pub(crate) type SparseBlocks = (Namespace, Vec<Key>);

#[derive(Debug)]
pub(crate) struct Refresh {
    due: Instant,
    /// Only a real use rewrites lost blocks. Otherwise a store that is too small would be sent the
    /// same prefix again and again.
    pub rewrites_lost_blocks: bool,
    pub sparse: Vec<SparseBlocks>,
}

#[derive(Debug, Default)]
pub(crate) struct RefreshQueue(HashMap<Key, Refresh>);

impl RefreshQueue {
    /// Queues a prefix that has just been hit or stored.
    pub fn note_use(&mut self, last: Key, sparse: Vec<SparseBlocks>) {
        if self.0.len() < PREFIXES_MAX || self.0.contains_key(&last) {
            self.0
                .insert(last, Refresh { due: Instant::now(), rewrites_lost_blocks: true, sparse });
        }
    }

    /// Queues a prefix that was just touched to be touched again, after `RETOUCH_DELAY`.
    pub fn retouch_later(&mut self, last: Key) {
        let due = Instant::now() + RETOUCH_DELAY;
        if self.0.len() < PREFIXES_MAX / 2 {
            let refresh = Refresh { due, rewrites_lost_blocks: false, sparse: Vec::new() };
            self.0.entry(last).or_insert(refresh);
        }
        self.0.entry(last).and_modify(|refresh| refresh.due = due);
    }

    /// The prefixes that are due. Real uses come first, and the newest of those.
    pub fn due(&mut self) -> Vec<Key> {
        let now = Instant::now();
        self.0.retain(|_, refresh| now < refresh.due + WAIT_MAX);
        let mut due: Vec<_> = self.0.iter().filter(|(_, refresh)| refresh.due <= now).collect();
        due.sort_unstable_by_key(|(_, refresh)| {
            Reverse((refresh.rewrites_lost_blocks, refresh.due))
        });
        due.into_iter().map(|(last, _)| *last).collect()
    }

    pub fn take_if_due(&mut self, last: &Key) -> Option<Refresh> {
        (self.0.get(last)?.due <= Instant::now()).then(|| self.0.remove(last))?
    }
}
