//! Keeps what is hot on this host in the remote store, which evicts without telling anyone.
//!
//! The prefix of each block that is hit or stored is touched there, and what the store has lost is
//! sent again. Its first half is touched once more a little later, and so on, so that an LRU store
//! drops tails before heads.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use kvcache_core::Key;
use kvcache_storage::remote::Remote;

use super::Lower;
use crate::state::State;

const TIPS_MAX: usize = 4096;
/// A prefix that has not had its turn by then must be used again to get one.
const WAIT_MAX: Duration = Duration::from_secs(30);
const ROUND_REST: Duration = Duration::from_millis(100);
/// Valkey's clock of last uses counts whole seconds.
const HEAD_DELAY: Duration = Duration::from_millis(1100);
/// These two bound the cost to the store.
const VALKEY_KEYS_PER_SECOND: u32 = 10_000;
const S3_TIME_PER_PREFIX: Duration = Duration::from_secs(1);
/// A block is checked once in a round, however many prefixes have it.
const ROUND_TIME: Duration = Duration::from_secs(1);

/// The sparse blocks of a hit, with their namespace's digest.
pub(super) type Window = (Key, Vec<Key>);

#[derive(Debug)]
struct Visit {
    due: Instant,
    /// Only a use does. Otherwise a store that is too small would be sent a prefix again and again.
    repairs: bool,
    windows: Vec<Window>,
}

/// The last blocks of the prefixes that are waiting for a visit.
#[derive(Debug, Default)]
pub(super) struct Upkeep(HashMap<Key, Visit>);

impl Upkeep {
    pub fn note_use(&mut self, tip: Key, windows: Vec<Window>) {
        if self.0.len() < TIPS_MAX || self.0.contains_key(&tip) {
            self.0.insert(tip, Visit { due: Instant::now(), repairs: true, windows });
        }
    }

    /// A visit that it was due for waits as long, since it has only just been touched.
    fn note_head(&mut self, tip: Key) {
        let due = Instant::now() + HEAD_DELAY;
        if self.0.len() < TIPS_MAX / 2 {
            self.0.entry(tip).or_insert(Visit { due, repairs: false, windows: Vec::new() });
        }
        self.0.entry(tip).and_modify(|visit| visit.due = due);
    }

    /// Those that repair come first, and the newest of those.
    fn due(&mut self) -> Vec<Key> {
        let now = Instant::now();
        self.0.retain(|_, visit| now < visit.due + WAIT_MAX);
        let mut due: Vec<_> = self.0.iter().filter(|(_, visit)| visit.due <= now).collect();
        due.sort_unstable_by_key(|(_, visit)| std::cmp::Reverse((visit.repairs, visit.due)));
        due.into_iter().map(|(tip, _)| *tip).collect()
    }

    fn take_if_due(&mut self, tip: &Key) -> Option<Visit> {
        (self.0.get(tip)?.due <= Instant::now()).then(|| self.0.remove(tip))?
    }
}

/// It returns only if there is no remote tier.
pub(super) async fn run(state: &State) {
    let Some(tier) = &state.tiers.remote else { return };
    let Some(remote) = tier.remote() else { return };
    loop {
        tokio::time::sleep(ROUND_REST).await;
        let due = if tier.can_read() { state.tiers.upkeep.lock().due() } else { continue };
        let (started, mut checked) = (Instant::now(), HashSet::new());
        for tip in due.into_iter().take_while(|_| started.elapsed() < ROUND_TIME) {
            // It has its turn once it is written, and is then the store's newest block.
            if tier.can_write() && tier.queue.lock().has(&tip) {
                continue;
            }
            let Some(visit) = state.tiers.upkeep.lock().take_if_due(&tip) else { continue };
            let rest = check_prefix(state, (tier, remote), (tip, visit), &mut checked).await;
            if !rest.is_zero() {
                tokio::time::sleep(rest).await;
            }
        }
    }
}

/// Returns how long to rest for it.
async fn check_prefix(
    state: &State,
    (tier, remote): (&Lower, &Remote),
    (tip, visit): (Key, Visit),
    checked: &mut HashSet<Key>,
) -> Duration {
    let chain = state.cache.lock().prefix_back_to(&tip, |key| checked.contains(key));
    let head = chain.as_ref().and_then(|(_, keys)| keys[..keys.len() / 2].last().copied());
    let mut count = 0;
    for (digest, mut keys) in chain.into_iter().chain(visit.windows) {
        keys.retain(|key| checked.insert(*key));
        count += keys.len() as u64;
        let lost = remote.refresh(&digest, &keys).await;
        if visit.repairs && tier.can_write() {
            tier.enqueue(&mut state.cache.lock(), &lost);
        }
    }
    if remote.address().is_s3() {
        return S3_TIME_PER_PREFIX * u32::from(count > 0);
    }
    head.inspect(|head| state.tiers.upkeep.lock().note_head(*head));
    Duration::from_secs(count) / VALKEY_KEYS_PER_SECOND
}
