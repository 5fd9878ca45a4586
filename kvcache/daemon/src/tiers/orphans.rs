//! The disk takes a block only after its parent. One that came without it is written again, after
//! the ancestors that the disk lacks.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use kvcache_core::{Cache, Key};

const RETRIED_MAX: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Orphans {
    /// Each gets one more try, so that a prefix which the disk will not keep is not sent for good.
    retried: HashSet<Key>,
    since: Option<Instant>,
}

impl Orphans {
    /// `refused` are in the order of writing. Returns the blocks to write next, parents first, and
    /// how many of `refused` are given up.
    pub fn with_ancestors(
        &mut self,
        cache: &Cache,
        refused: &[Key],
        is_on_disk: impl Fn(&Key) -> bool,
    ) -> (Vec<Key>, u64) {
        if self.retried.len() > RETRIED_MAX {
            *self = Self::default();
        }
        if !refused.is_empty() {
            self.since.get_or_insert_with(Instant::now);
        }
        let (mut again, mut planned, mut given_up) = (Vec::new(), HashSet::new(), 0);
        for key in refused {
            let mut is_hopeless = false;
            let prefix = cache.prefix_back_to(key, |key| {
                let is_provided = is_on_disk(key) || planned.contains(key);
                is_hopeless = !is_provided && self.retried.contains(key);
                is_provided || is_hopeless
            });
            let Some((_, keys)) = prefix else {
                given_up += 1;
                continue;
            };
            self.retried.extend(&keys);
            if is_hopeless {
                given_up += 1;
            } else {
                planned.extend(keys.iter().copied());
                again.extend(keys);
            }
        }
        (again, given_up)
    }

    /// Gives them another chance after a while. Call it when the queue is empty.
    pub fn forget(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() > RETRY_INTERVAL) {
            *self = Self::default();
        }
    }
}
