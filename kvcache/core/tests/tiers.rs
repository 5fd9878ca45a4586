//! Where blocks reside, and how they pass through the staging area.
#![cfg(test)]

mod common;

use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, Key, Namespace, Policy, StagedStore, TierSet};

const CLIENT: u64 = 1;
const NOW: Duration = Duration::ZERO;

fn cache() -> Cache {
    let mut cache = Cache::new(Policy::Lru);
    cache.add_segment(4096);
    cache.add_client(CLIENT);
    cache
}

fn stage(cache: &mut Cache, namespace: &Namespace, keys: &[Key]) {
    let parent = Some(&namespace.digest);
    let store = StagedStore { namespace, shard: 0, parent, keys, tiers: TierSet::ALL };
    let lease = cache.begin_staged_store(CLIENT, store, NOW).unwrap().lease.unwrap();
    cache.finish(CLIENT, lease, true).unwrap();
}

#[test]
fn a_blocks_location_follows_it_from_a_tier_into_staging_and_the_pool() {
    let (mut cache, model) = (cache(), namespace(1, &[64]));
    let prompt = keys(&model, [1]);
    let (key, second) = (&prompt[0], TierSet::NONE.with(1));
    assert!(!cache.is_on_host(&model, key, TierSet::ALL));

    cache.listing_mut(1).insert(model.fingerprint(key));
    assert_eq!(
        (cache.tiers_with(&model, key, TierSet::ALL), cache.is_in_memory(key)),
        (second, false)
    );
    assert!(cache.is_on_host(&model, key, second));
    assert!(!cache.is_on_host(&model, key, TierSet::NONE.with(0)));
    assert!(!cache.is_on_host(&namespace(1, &[128]), key, TierSet::ALL));

    let fill = cache.begin_staged_fill(&model, &prompt, NOW).remove(0);
    assert_eq!((cache.is_in_memory(key), fill.tiers), (true, second));
    assert!(cache.end_fill(fill, true, NOW));
    assert_eq!((cache.is_in_memory(key), cache.lookup(&prompt, NOW)), (true, 0));

    let fill = cache.begin_chain_fill(&model, &prompt, false, NOW).remove(0);
    assert!(cache.end_fill(fill, true, NOW));
    assert_eq!(cache.lookup(&prompt, NOW), 1);
}

#[test]
fn a_takeover_keeps_a_staged_block_even_beside_a_cleared_one_with_its_key() {
    let (mut old, model) = (cache(), namespace(1, &[64]));
    let (other, prompt) = (keys(&model, [9]), keys(&model, [1]));
    // The first block's id is free again later, so the live block comes before the cleared one.
    stage(&mut old, &model, &other);
    let kept = old.acquire(&other[0]).unwrap();
    stage(&mut old, &model, &prompt);
    assert_eq!(old.begin_staged_load(CLIENT, &model, 0, &prompt).unwrap().blocks, 1);
    old.release(kept);
    old.clear(|_| true);
    old.expire(NOW);
    assert!(!old.is_in_memory(&prompt[0]));
    stage(&mut old, &model, &prompt);

    let mut new = cache();
    let export = old.freeze();
    let snapshot = old.snapshot(export, NOW);
    new.restore_blocks(&snapshot, NOW).unwrap();
    new.restore(snapshot, NOW).unwrap();
    assert_eq!(new.usage().blocks, 2);
    assert!(new.is_in_memory(&prompt[0]));
    assert_eq!(new.lookup(&prompt, NOW), 0);
}
