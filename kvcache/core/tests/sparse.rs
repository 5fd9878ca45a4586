//! Sparse blocks, and hits that need several parts.
#![cfg(test)]

mod common;

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, Grant, HINT_LIFETIME, Key, Namespace, Policy, PromptPart};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CLIENT: u64 = 1;
const START: Duration = Duration::ZERO;

fn cache(blocks: u32) -> Cache {
    let mut cache = Cache::new(Policy::Lru);
    cache.add_segment(blocks * 64);
    cache.add_client(CLIENT);
    cache
}

fn wanted(keys: &[Key], block_tokens: u32, reach: u64) -> PromptPart<'_> {
    let block_tokens = NonZeroU32::new(block_tokens).unwrap();
    PromptPart { reach_tokens: NonZeroU64::new(reach), ..PromptPart::chain(keys, block_tokens) }
}

fn begin(cache: &mut Cache, model: &Namespace, shard: usize, keys: &[Key]) -> Grant {
    cache.begin_sparse_store(CLIENT, model, shard, &model.digest, keys, START).unwrap()
}

/// Returns the positions in `keys` of the blocks that were written.
fn store(cache: &mut Cache, model: &Namespace, shard: usize, keys: &[Key]) -> Vec<u32> {
    let grant = begin(cache, model, shard, keys);
    let places = grant.places;
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    places
}

fn store_chain(cache: &mut Cache, model: &Namespace, keys: &[Key], now: Duration) -> usize {
    let grant = cache.begin_store(CLIENT, model, 0, &model.digest, keys, now).unwrap();
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    grant.blocks
}

fn loadable(cache: &mut Cache, model: &Namespace, keys: &[Key]) -> usize {
    let grant = cache.begin_sparse_load(None, CLIENT, model, 0, keys).unwrap();
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    grant.blocks
}

#[test]
fn a_store_fills_only_the_holes() {
    let (mut cache, model) = (cache(16), namespace(1, &[64]));
    let blocks = keys(&model, 0..6);
    store(&mut cache, &model, 0, &[blocks[1], blocks[3], blocks[4]]);
    assert_eq!(loadable(&mut cache, &model, &blocks[3..]), 2);
    assert_eq!(store(&mut cache, &model, 0, &blocks), [0, 2, 5]);
    assert_eq!(loadable(&mut cache, &model, &blocks), 6);
}

#[test]
fn a_block_is_a_hit_only_in_its_namespace_and_with_every_shard() {
    let (mut cache, model, other) = (cache(16), namespace(1, &[64, 64]), namespace(2, &[64]));
    let blocks = keys(&model, 0..3);
    store(&mut cache, &model, 0, &blocks);
    store(&mut cache, &model, 1, &blocks[..2]);
    assert_eq!(loadable(&mut cache, &model, &blocks), 2);
    assert_eq!(cache.match_parts(&[wanted(&blocks, 1, 1)], 3, false, START).tokens, 2);
    assert_eq!(loadable(&mut cache, &other, &blocks), 0);
    assert!(store(&mut cache, &other, 0, &blocks).is_empty());
}

#[test]
fn a_store_that_is_dropped_or_repeats_a_key_leaves_nothing() {
    let (mut cache, model) = (cache(16), namespace(1, &[64]));
    let blocks = keys(&model, 0..2);
    assert_eq!(begin(&mut cache, &model, 0, &[blocks[0], blocks[1], blocks[0]]).places, [0, 1]);
    assert_eq!(loadable(&mut cache, &model, &blocks), 0);
    cache.remove_client(CLIENT);
    let usage = cache.usage();
    assert_eq!((usage.blocks, usage.used_bytes, usage.leases), (0, 0, 0));
}

#[test]
fn blocks_whose_anchor_is_gone_are_not_taken() {
    let (mut cache, full, window) = (cache(4), namespace(1, &[64]), namespace(2, &[64]));
    let (chain, blocks) = (keys(&full, 0..2), keys(&window, 0..3));
    let anchored = |cache: &mut Cache| {
        cache.begin_sparse_store(CLIENT, &window, 0, &chain[1], &blocks, START).unwrap().places
    };
    assert!(anchored(&mut cache).is_empty());
    store_chain(&mut cache, &full, &chain, START);
    assert_eq!(anchored(&mut cache), [0, 1]);
    assert_eq!(cache.lookup(&chain, START), 2);
}

#[test]
fn a_match_keeps_its_window_for_a_moment_and_a_lease_until_it_ends() {
    let (mut cache, window, other) = (cache(8), namespace(1, &[64]), namespace(2, &[64]));
    let (blocks, flood) = (keys(&window, 0..8), keys(&other, 0..8));
    store(&mut cache, &window, 0, &blocks);
    assert_eq!(cache.match_parts(&[wanted(&blocks, 1, 3)], 8, false, START).tokens, 8);
    assert_eq!(store_chain(&mut cache, &other, &flood, START), 5);
    let load = cache.begin_sparse_load(None, CLIENT, &window, 0, &blocks[5..7]).unwrap();
    assert_eq!(store_chain(&mut cache, &other, &flood, HINT_LIFETIME), 1);
    cache.finish(CLIENT, load.lease.unwrap(), true).unwrap();
    assert_eq!(store_chain(&mut cache, &other, &flood, HINT_LIFETIME), 2);
}

/// A block's tokens, the reach, the blocks that are missing, and whether the part is chunked.
fn sparse_part() -> impl Strategy<Value = (u32, u64, BTreeSet<usize>, bool)> {
    (1..4u32, 1..9u64, prop::collection::btree_set(0..36usize, 0..9), any::<bool>())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_match_is_the_longest_hit_that_every_part_can_serve(
        chain_blocks in 0..19usize,
        max_tokens in 0..40u64,
        sparse in prop::collection::vec(sparse_part(), 1..4),
    ) {
        let (mut cache, full) = (cache(256), namespace(0, &[64]));
        let chain = keys(&full, 0..18);
        store_chain(&mut cache, &full, &chain[..chain_blocks], START);
        let mut all_keys = Vec::new();
        for (id, (size, _, missing, _)) in (1..).zip(&sparse) {
            let model = namespace(id, &[64]);
            let blocks = keys(&model, 0..36 / size);
            let kept = (0..blocks.len()).filter(|i| !missing.contains(i)).map(|i| blocks[i]);
            store(&mut cache, &model, 0, &kept.collect::<Vec<_>>());
            all_keys.push(blocks);
        }
        let mut parts = vec![wanted(&chain, 2, 0)];
        for (keys, &(size, reach, _, is_chunked)) in all_keys.iter().zip(&sparse) {
            parts.push(PromptPart { is_chunked, ..wanted(keys, size, reach) });
        }

        let serves = |tokens: u64| sparse.iter().all(|&(size, reach, ref missing, is_chunked)| {
            let has = |token| !missing.contains(&((token / u64::from(size)) as usize));
            let first = if is_chunked { tokens / reach * reach } else { tokens.saturating_sub(reach) };
            tokens.is_multiple_of(size.into()) && (first..tokens).all(has)
        });
        let ends = (0..=max_tokens.min(2 * chain_blocks as u64)).filter(|t| t % 2 == 0);
        let expected = ends.rev().find(|&tokens| serves(tokens));
        let found = cache.match_parts(&parts, max_tokens, false, START);
        prop_assert_eq!((Some(found.tokens), found.blocks[0]), (expected, chain_blocks));
    }
}
