//! What the cache promises, one case at a time.
#![cfg(test)]

mod common;

use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{
    Cache, Error, Grant, HINT_LIFETIME, Key, LEASES_PER_CLIENT_MAX, NAMESPACES_MAX, Namespace,
};

const CLIENT: u64 = 1;
const START: Duration = Duration::ZERO;
const LATER: Duration = HINT_LIFETIME;

fn cache(segments: &[u32]) -> Cache {
    let mut cache = Cache::default();
    segments.iter().for_each(|&bytes| cache.add_segment(bytes));
    cache.add_client(CLIENT);
    cache
}

/// Stores shard 0 of `keys[from..]`, and returns the number of blocks written.
fn store(cache: &mut Cache, model: &Namespace, keys: &[Key], from: usize, now: Duration) -> usize {
    let parent = from.checked_sub(1).map_or(model.digest, |before| keys[before]);
    let grant = cache.begin_store(CLIENT, model, 0, &parent, &keys[from..], now).unwrap();
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    grant.blocks
}

#[test]
fn a_tail_goes_first_even_if_it_was_stored_last() {
    let (mut cache, model) = (cache(&[8 * 64]), namespace(1, &[64]));
    let long = keys(&model, 0..8);
    store(&mut cache, &model, &long[..4], 0, START);
    store(&mut cache, &model, &long, 4, START);
    store(&mut cache, &model, &keys(&model, 100..103), 0, START);
    assert_eq!(cache.lookup(&long, START), 5);
}

#[test]
fn a_prompt_larger_than_the_pool_keeps_its_head() {
    let (mut cache, model) = (cache(&[4 * 64]), namespace(1, &[64]));
    let long = keys(&model, 0..10);
    assert_eq!(store(&mut cache, &model, &long, 0, START), 4);
    assert_eq!(store(&mut cache, &model, &long, 4, START), 0);
    assert_eq!(cache.lookup(&long, START), 4);
}

#[test]
fn a_block_larger_than_the_pool_evicts_nothing() {
    let (mut cache, small, huge) = (cache(&[256]), namespace(1, &[64]), namespace(2, &[512]));
    store(&mut cache, &small, &keys(&small, 0..4), 0, START);
    assert_eq!(store(&mut cache, &huge, &keys(&huge, 0..1), 0, START), 0);
    assert_eq!(cache.usage().blocks, 4);
}

#[test]
fn a_hit_stops_before_a_block_that_lacks_one_shard() {
    let (mut cache, model) = (cache(&[4096]), namespace(1, &[64, 64]));
    let prompt = keys(&model, 0..5);
    store(&mut cache, &model, &prompt, 0, START);
    let grant = cache.begin_store(CLIENT, &model, 1, &model.digest, &prompt[..3], START).unwrap();
    assert_eq!(cache.lookup(&prompt, START), 0);
    cache.finish(CLIENT, grant.lease.unwrap(), true).unwrap();
    assert_eq!(cache.lookup(&prompt, START), 3);
    assert_eq!(cache.begin_load(CLIENT, &model, 0, &prompt).unwrap().blocks, 3);
}

#[test]
fn lookups_without_a_load_protect_a_prefix_only_briefly() {
    let (mut cache, model) = (cache(&[4 * 64]), namespace(1, &[64]));
    let (old, new) = (keys(&model, 0..4), keys(&model, 10..14));
    store(&mut cache, &model, &old, 0, START);
    for _ in 0..1000 {
        assert_eq!(cache.lookup(&old, START), 4);
    }
    assert_eq!(store(&mut cache, &model, &new, 0, START), 0);
    assert_eq!(store(&mut cache, &model, &new, 0, LATER), 4);
}

#[test]
fn a_lease_outlasts_any_time_and_stores_resume_after_it() {
    let (mut cache, model) = (cache(&[4 * 64]), namespace(1, &[64]));
    let (old, new) = (keys(&model, 0..4), keys(&model, 10..14));
    store(&mut cache, &model, &old, 0, START);
    let lease = cache.begin_load(CLIENT, &model, 0, &old).unwrap().lease.unwrap();
    assert_eq!(store(&mut cache, &model, &new, 0, LATER * 100_000), 0);
    cache.finish(CLIENT, lease, true).unwrap();
    assert_eq!(cache.finish(CLIENT, lease, true), Err(Error::UnknownLease(lease)));
    assert_eq!(store(&mut cache, &model, &new, 0, LATER * 100_000), 4);
}

#[test]
fn mixed_block_sizes_strand_no_memory() {
    const POOL: u64 = 4 << 20;
    let mut cache = cache(&[1 << 20; 4]);
    let (small, large) = (namespace(1, &[4096]), namespace(2, &[23 * 4096]));
    let mut round = 0;
    while cache.usage().counters.stored_bytes < 20 * POOL {
        round += 1;
        let model = if round % 5 == 0 { &large } else { &small };
        store(&mut cache, model, &keys(model, (0..1 + round % 3).map(|_| round)), 0, LATER * round);
        // Refreshing old prompts keeps the eviction order unlike the address order.
        let old = round.saturating_sub(round * 7 % 97);
        cache.lookup(&keys(&small, [old]), LATER * round);
    }
    for round in round + 1..round + 100 {
        assert_eq!(store(&mut cache, &large, &keys(&large, [round]), 0, LATER * round), 1);
    }
    let usage = cache.usage();
    let held = usage.namespaces.iter().find(|held| held.namespace == large).unwrap();
    assert!(held.blocks * large.block_bytes() >= POOL * 95 / 100, "{usage:?}");
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let (mut cache, model, other) = (cache(&[4096]), namespace(1, &[64]), namespace(2, &[64]));
    let prompt = keys(&model, 0..3);
    store(&mut cache, &model, &prompt, 0, START);
    cache.add_client(2);
    let lease = cache.begin_load(CLIENT, &model, 0, &prompt).unwrap().lease.unwrap();

    assert_eq!(cache.finish(2, lease, true), Err(Error::UnknownLease(lease)));
    let mut load = |client, model: &Namespace, shard, keys: &[Key]| {
        cache.begin_load(client, model, shard, keys).unwrap_err()
    };
    assert_eq!(load(9, &model, 0, &prompt), Error::UnknownClient);
    assert_eq!(load(2, &model, 1, &prompt), Error::NoSuchShard { shard: 1, shards: 1 });
    assert_eq!(load(2, &namespace(1, &[128]), 0, &prompt), Error::NamespaceConflict);
    assert_eq!(load(2, &other, 0, &prompt), Error::BrokenChain);
    assert_eq!(load(2, &model, 0, &[prompt[0], prompt[2]]), Error::BrokenChain);
    for shards in [&[][..], &[0], &[u32::MAX], &[64; 65]] {
        assert!(matches!(load(2, &namespace(3, shards), 0, &prompt), Error::InvalidNamespace(_)));
    }
    let foreign_parent = cache.begin_store(2, &other, 0, &prompt[0], &keys(&other, 0..1), START);
    assert_eq!(foreign_parent, Ok(Grant::default()));

    let usage = cache.usage();
    assert_eq!((usage.blocks, usage.leases, cache.lookup(&prompt, START)), (3, 1, 3));
}

#[test]
fn leases_and_namespaces_are_bounded() {
    let mut cache = cache(&[1 << 20]);
    let numbered = |number: usize| {
        let mut model = namespace(0, &[64]);
        model.digest[..8].copy_from_slice(&number.to_le_bytes());
        (keys(&model, [0]), model)
    };
    for (prompt, model) in (0..NAMESPACES_MAX).map(numbered) {
        assert_eq!(store(&mut cache, &model, &prompt, 0, START), 1);
    }
    let (prompt, model) = numbered(NAMESPACES_MAX);
    let refused = cache.begin_store(CLIENT, &model, 0, &model.digest, &prompt, START);
    assert_eq!(refused, Err(Error::TooManyNamespaces));

    let (prompt, model) = numbered(0);
    for _ in 0..LEASES_PER_CLIENT_MAX {
        cache.begin_load(CLIENT, &model, 0, &prompt).unwrap();
    }
    assert_eq!(cache.begin_load(CLIENT, &model, 0, &prompt), Err(Error::TooManyLeases));
}
