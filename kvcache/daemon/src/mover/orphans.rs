//! A local tier takes a block only after its parent. A block that it declines is written once more,
//! after the ancestors that the tier lacks.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use kvcache_core::tables::SplitMap;
use kvcache_core::{Cache, Key};

const RETRIED_MAX: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Orphans {
    /// A block is retried only once, or a prefix that the tier will not keep would be sent forever.
    retried: SplitMap<Key, ()>,
    since: Option<Instant>,
}

pub(super) struct Retry {
    /// The blocks to write next, parents first.
    pub keys: Vec<Key>,
    /// How many declined blocks will not be tried again.
    pub given_up: u64,
}

impl Orphans {
    /// `declined` must be in the order of writing.
    pub fn plan_retry(
        &mut self,
        cache: &Cache,
        declined: &[Key],
        is_in_tier: impl Fn(&Key) -> bool,
    ) -> Retry {
        if !declined.is_empty() {
            if self.retried.count() > RETRIED_MAX {
                *self = Self::default();
            }
            self.since.get_or_insert_with(Instant::now);
        }
        let (mut again, mut planned, mut given_up) = (Vec::new(), HashSet::new(), 0);
        for key in declined {
            let mut is_hopeless = false;
            let prefix = cache.prefix_back_to(key, |key| {
                let is_provided = is_in_tier(key) || planned.contains(key);
                is_hopeless = !is_provided && self.retried.get(key).is_some();
                is_provided || is_hopeless
            });
            let Some((_, keys)) = prefix else {
                given_up += 1;
                continue;
            };
            keys.iter().for_each(|&key| _ = self.retried.insert(key, ()));
            if is_hopeless {
                given_up += 1;
            } else {
                planned.extend(keys.iter().copied());
                again.extend(keys);
            }
        }
        Retry { keys: again, given_up }
    }

    /// Allows new retries after a while. Call it when the write queue is empty.
    pub fn forget_if_due(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() > RETRY_INTERVAL) {
            *self = Self::default();
        }
    }
}
