//! Seeded random operations, checked against a model that is simple enough to trust by reading.
#![cfg(test)]

mod common;

use common::{keys, namespace};
use kvcache_core::{Cache, HINT_LIFETIME, Key, Policy};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A small alphabet makes prompts share prefixes.
fn prompt() -> impl Strategy<Value = Vec<u32>> {
    prop::collection::vec(0u32..2, 1..8)
}

/// LRU in its plainest form: a list, oldest first, in which a use moves a prefix to the end.
#[derive(Default)]
struct ListLru(Vec<Key>);

impl ListLru {
    fn touch(&mut self, keys: &[Key]) {
        self.0.retain(|key| !keys.contains(key));
        self.0.extend(keys.iter().rev());
    }

    fn lookup(&mut self, keys: &[Key]) -> usize {
        let hit = keys.iter().take_while(|key| self.0.contains(key)).count();
        self.touch(&keys[..hit]);
        hit
    }

    fn store(&mut self, keys: &[Key], capacity: usize) {
        self.touch(keys);
        self.0.drain(..self.0.len().saturating_sub(capacity));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_index_evicts_like_a_list(
        capacity in 1..20usize,
        steps in prop::collection::vec((any::<bool>(), prompt()), 1..100),
    ) {
        let model = namespace(1, &[64]);
        let (mut cache, mut list) = (Cache::new(Policy::Lru), ListLru::default());
        cache.add_segment(capacity as u32 * 64);
        cache.add_client(0);
        for (time, (store, tokens)) in (0u32..).zip(steps) {
            let (keys, now) = (keys(&model, tokens), HINT_LIFETIME * time);
            if store {
                let grant = cache.begin_store(0, &model, 0, &model.digest, &keys, now).unwrap();
                grant.lease.inspect(|&lease| cache.finish(0, lease, true).unwrap());
                list.store(&keys, capacity);
            } else {
                prop_assert_eq!(cache.lookup(&keys, now), list.lookup(&keys));
            }
            prop_assert_eq!(cache.usage().blocks, list.0.len() as u64);
        }
    }

    /// A client can send any keys in any order, and the policy sees them before any check.
    #[test]
    fn keys_that_form_no_chain_strand_nothing(
        steps in prop::collection::vec((0..6u8, 0..12u8, prop::collection::vec(0..12u8, 0..7)), 1..300),
    ) {
        let (model, mut cache) = (namespace(1, &[64]), Cache::with_estimates(Policy::Learned));
        cache.add_segment(5 * 64);
        cache.add_client(0);
        for (time, (kind, parent, keys)) in (0u32..).zip(steps) {
            let (keys, now) = (Vec::from_iter(keys.iter().map(|&id| [id; 32])), HINT_LIFETIME * time);
            let parent = if kind % 2 == 0 { model.digest } else { [parent; 32] };
            if kind < 3 {
                prop_assert!(cache.lookup(&keys, now) <= keys.len());
            } else if let Ok(grant) = cache.begin_store(0, &model, 0, &parent, &keys, now) {
                grant.lease.inspect(|&lease| cache.finish(0, lease, time % 7 > 0).unwrap());
            }
        }
        let (fresh, later) = (keys(&model, 0..5), HINT_LIFETIME * 1000);
        prop_assert_eq!(cache.begin_store(0, &model, 0, &model.digest, &fresh, later).unwrap().blocks, 5);
    }
}
