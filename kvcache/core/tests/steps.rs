//! Work that grows with the pool is done in steps, between which the cache stays right.
#![cfg(test)]

mod common;

use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, Change, Key, Namespace, Policy};

const CLIENT: u64 = 1;
const NOW: Duration = Duration::ZERO;
const BLOCKS: u32 = 40_000;
/// No call may remove more blocks than this beyond what it stores.
const STEP_MAX: u64 = 5000;

fn empty() -> Cache {
    let mut cache = Cache::new(Policy::Learned);
    cache.add_segment(BLOCKS * 64);
    cache.add_client(CLIENT);
    cache
}

fn store(cache: &mut Cache, model: &Namespace, keys: &[Key]) -> usize {
    let grant = cache.begin_store(CLIENT, model, 0, &model.digest, keys, NOW).unwrap();
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    grant.blocks
}

/// A cache that one model fills with four prompts.
fn full() -> (Cache, Namespace, Vec<Vec<Key>>) {
    let (mut cache, model) = (empty(), namespace(1, &[64]));
    let prompt = |text| keys(&model, std::iter::repeat_n(text, BLOCKS as usize / 4));
    let prompts = Vec::from_iter((0..4).map(prompt));
    prompts.iter().for_each(|keys| assert_eq!(store(&mut cache, &model, keys), keys.len()));
    (cache, model, prompts)
}

/// Repeats `step` while it returns true, and checks how much each removes.
fn in_steps(cache: &mut Cache, mut step: impl FnMut(&mut Cache) -> bool) {
    let mut has_more = true;
    while has_more {
        let before = cache.usage().blocks;
        has_more = step(cache);
        assert!(before.saturating_sub(cache.usage().blocks) <= STEP_MAX);
    }
}

#[test]
fn a_clear_takes_effect_at_once_and_spares_what_is_stored_meanwhile() {
    let (mut cache, model, prompts) = full();
    let load = cache.begin_load(CLIENT, &model, 0, &prompts[1][..7]).unwrap();
    cache.take_changes();
    assert_eq!(cache.clear(|_| true), BLOCKS.into());
    assert!(prompts.iter().all(|keys| cache.leading_hits(keys) == 0));
    assert_eq!(store(&mut cache, &model, &prompts[3][..100]), 100);
    in_steps(&mut cache, Cache::reclaim);
    assert_eq!((cache.usage().blocks, cache.leading_hits(&prompts[3])), (107, 100));

    cache.finish(CLIENT, load.lease.unwrap(), true).unwrap();
    in_steps(&mut cache, Cache::reclaim);
    let usage = cache.usage();
    assert_eq!((usage.blocks, usage.namespaces.len(), usage.counters.evicted_blocks), (100, 1, 0));
    let changes = cache.take_changes();
    let last_of = |key| changes.iter().rfind(|change: &&Change| change.key == key).unwrap();
    assert!(last_of(prompts[3][0]).is_present && !last_of(prompts[1][0]).is_present);
}

#[test]
fn a_clear_during_an_export_is_finished_in_steps_by_the_new_cache() {
    let ((mut old, _, prompts), mut new) = (full(), empty());
    let mut export = old.freeze();
    old.export_blocks(&mut export);
    old.clear(|_| true);
    let snapshot = old.snapshot(export, NOW);
    new.restore_blocks(&snapshot, NOW).unwrap();
    new.restore(snapshot, NOW).unwrap();
    assert!(prompts.iter().all(|keys| new.leading_hits(keys) == 0));
    in_steps(&mut new, |cache| {
        cache.expire(NOW);
        cache.reclaim()
    });
    assert_eq!(new.usage().blocks, 0);
}

#[test]
fn a_quota_is_reached_in_steps_even_while_the_model_stores() {
    let (mut cache, model, prompts) = full();
    cache.set_quota("model-1", Some(u64::from(BLOCKS) * 16)).unwrap();
    in_steps(&mut cache, |cache| store(cache, &model, &keys(&model, [9])) > 0);
    in_steps(&mut cache, Cache::reclaim);
    assert_eq!(cache.usage().blocks, u64::from(BLOCKS) / 4);
    assert_eq!(cache.leading_hits(&prompts[3]), prompts[3].len());
}

#[test]
fn a_large_block_displaces_small_ones_in_steps() {
    let (mut cache, large) = (full().0, namespace(2, &[BLOCKS * 16]));
    let prompt = keys(&large, [1, 2]);
    in_steps(&mut cache, |cache| {
        let (stored, must_repeat) = cache.with_eviction_limit(2, |own| store(own, &large, &prompt));
        assert_eq!(stored, if must_repeat { 0 } else { 2 });
        must_repeat
    });
    assert_eq!(cache.leading_hits(&prompt), 2);
}

#[test]
fn what_happens_after_the_blocks_are_sent_ahead_reaches_the_new_cache() {
    let ((mut old, model, prompts), other) = (full(), namespace(2, &[64]));
    let [done, failed, running] = [5, 6, 7].map(|text| keys(&model, [text; 3]));
    let cleared = keys(&other, [1]);
    store(&mut old, &other, &cleared);
    let leases = [&done, &failed, &running].map(|keys| {
        old.begin_store(CLIENT, &model, 0, &model.digest, keys, NOW).unwrap().lease.unwrap()
    });
    let (mut export, mut new) = (old.freeze(), empty());
    while old.export_blocks(&mut export) {}
    new.restore_blocks(&export.take_blocks(), NOW).unwrap();

    old.finish(CLIENT, leases[0], true).unwrap();
    old.finish(CLIENT, leases[1], false).unwrap();
    old.clear(|namespace| *namespace == other);
    assert_eq!(old.pin(&prompts[1], Duration::from_secs(9), NOW), Ok(prompts[1].len()));
    assert!(!old.reclaim());
    new.restore(old.snapshot(export, NOW), NOW).unwrap();

    let hits = |cache: &Cache| [&done, &failed, &running, &cleared].map(|k| cache.leading_hits(k));
    assert_eq!((hits(&new), new.pinned_bytes()), ([3, 0, 0, 0], old.pinned_bytes()));
    new.finish(CLIENT, leases[2], true).unwrap();
    assert_eq!(store(&mut new, &model, &failed), 3);
    assert_eq!(hits(&new), [3, 3, 3, 0]);
    store(&mut new, &model, &keys(&model, std::iter::repeat_n(8, BLOCKS as usize)));
    assert_eq!(new.leading_hits(&prompts[1]), prompts[1].len());
}
