//! Seeded random operations, checked against models that are simple enough to trust by reading.
#![cfg(test)]

mod common;

use std::collections::HashSet;
use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, ClientId, Grant, HINT_LIFETIME, Key, Namespace, Policy};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SEGMENT_BYTES: usize = 1024;
const CLIENTS: ClientId = 3;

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

#[derive(Clone, Debug)]
enum Step {
    Lookup(usize, Vec<u32>),
    Begin {
        store: bool,
        client: ClientId,
        model: usize,
        shard: usize,
        tokens: Vec<u32>,
        from: usize,
    },
    Finish {
        which: usize,
        copied: bool,
    },
    Crash(ClientId),
}

fn step() -> impl Strategy<Value = Step> {
    let begin = (prop::bool::weighted(0.7), 0..CLIENTS, 0..2usize, 0..2usize, prompt(), 0..3usize);
    prop_oneof![
        2 => (0..2usize, prompt()).prop_map(|(model, tokens)| Step::Lookup(model, tokens)),
        10 => begin.prop_map(|(store, client, model, shard, tokens, from)| {
            Step::Begin { store, client, model, shard, from: from % tokens.len(), tokens }
        }),
        10 => (0..99usize, prop::bool::weighted(0.9))
            .prop_map(|(which, copied)| Step::Finish { which, copied }),
        1 => (0..CLIENTS).prop_map(Step::Crash),
    ]
}

/// A copy in progress. It takes place as late as possible: just before its lease ends.
struct Copy {
    client: ClientId,
    store: bool,
    grant: Grant,
    shards: Vec<(Key, usize)>,
    bytes: Vec<u8>,
}

impl Copy {
    fn addresses(&self) -> impl Iterator<Item = usize> {
        self.grant.extents.iter().flat_map(|extent| {
            let start = extent.segment as usize * SEGMENT_BYTES + extent.offset as usize;
            start..start + extent.len as usize
        })
    }
}

/// The cache, real bytes for its pool, and a record of what clients have done.
struct World {
    cache: Cache,
    models: [Namespace; 2],
    pool: Vec<u8>,
    copies: Vec<Copy>,
    committed: HashSet<(Key, usize)>,
    moved_bytes: [u64; 2],
    now: Duration,
}

impl World {
    fn new() -> Self {
        let mut cache = Cache::default();
        (0..2).for_each(|_| cache.add_segment(SEGMENT_BYTES as u32));
        (0..CLIENTS).for_each(|client| cache.add_client(client));
        Self {
            cache,
            models: [namespace(1, &[64]), namespace(2, &[150, 100])],
            pool: vec![0; 2 * SEGMENT_BYTES],
            copies: Vec::new(),
            committed: HashSet::new(),
            moved_bytes: [0; 2],
            now: Duration::ZERO,
        }
    }

    fn run(&mut self, step: Step) {
        self.now += HINT_LIFETIME / 5;
        match step {
            Step::Lookup(model, tokens) => {
                let keys = keys(&self.models[model], tokens);
                for key in &keys[..self.cache.lookup(&keys, self.now)] {
                    let mut shards = 0..self.models[model].shard_bytes.len();
                    assert!(shards.all(|shard| self.committed.contains(&(*key, shard))));
                }
            }
            Step::Begin { store, client, model, shard, tokens, from } => {
                let model = self.models[model].clone();
                let shard = shard % model.shard_bytes.len();
                self.begin(store, client, &model, shard, &keys(&model, tokens), from);
            }
            Step::Finish { which, copied } if !self.copies.is_empty() => {
                let copy = self.copies.swap_remove(which % self.copies.len());
                self.finish(&copy, copied);
            }
            Step::Finish { .. } => {}
            Step::Crash(client) => {
                self.copies.retain(|copy| copy.client != client);
                self.cache.remove_client(client);
                self.cache.add_client(client);
            }
        }
        let usage = self.cache.usage();
        assert_eq!(usage.leases, self.copies.len() as u64);
        assert_eq!([usage.counters.loaded_bytes, usage.counters.stored_bytes], self.moved_bytes);
    }

    fn begin(
        &mut self,
        store: bool,
        client: ClientId,
        model: &Namespace,
        shard: usize,
        keys: &[Key],
        from: usize,
    ) {
        let parent = from.checked_sub(1).map_or(model.digest, |before| keys[before]);
        let grant = if store {
            self.cache.begin_store(client, model, shard, &parent, &keys[from..], self.now).unwrap()
        } else {
            self.cache.begin_load(client, model, shard, &keys[from..]).unwrap()
        };
        assert_eq!(grant.lease.is_some(), grant.blocks > 0);
        let granted = &keys[from + grant.skipped..][..grant.blocks];
        let content = |key: &Key| {
            let key = *key;
            (0..model.shard_bytes[shard] as usize).map(move |at| key[at % 32] ^ (at + shard) as u8)
        };
        let bytes = granted.iter().flat_map(content).collect();
        let shards = granted.iter().map(|key| (*key, shard)).collect();
        let copy = Copy { client, store, grant, shards, bytes };
        assert_eq!(copy.addresses().count(), copy.bytes.len());

        let mine: HashSet<usize> = copy.addresses().collect();
        for other in self.copies.iter().filter(|other| store || other.store) {
            assert!(other.addresses().all(|at| !mine.contains(&at)), "a write overlaps a lease");
        }
        if store {
            mine.iter().for_each(|&at| self.pool[at] = 0xEE);
        }
        self.copies.extend(copy.grant.lease.is_some().then_some(copy));
    }

    fn finish(&mut self, copy: &Copy, copied: bool) {
        if !copy.store {
            assert_eq!(copy.addresses().map(|at| self.pool[at]).collect::<Vec<_>>(), copy.bytes);
        } else if copied {
            copy.addresses().zip(&copy.bytes).for_each(|(at, &byte)| self.pool[at] = byte);
            self.committed.extend(&copy.shards);
        }
        if copied {
            self.moved_bytes[usize::from(copy.store)] += copy.bytes.len() as u64;
        }
        self.cache.finish(copy.client, copy.grant.lease.unwrap(), copied).unwrap();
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

    #[test]
    fn loads_return_what_was_stored_and_nothing_leaks(steps in prop::collection::vec(step(), 1..200)) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.run(step));
        (0..CLIENTS).for_each(|client| world.run(Step::Crash(client)));

        let whole_pool = namespace(3, &[2 * SEGMENT_BYTES as u32]);
        let (keys, now) = (keys(&whole_pool, [0]), world.now + HINT_LIFETIME);
        let grant = world.cache.begin_store(0, &whole_pool, 0, &whole_pool.digest, &keys, now);
        prop_assert_eq!(grant.unwrap().blocks, 1);
        prop_assert_eq!(world.cache.usage().namespaces.len(), 1);
    }
}
