//! Which blocks a full pool drops when engines have some of them too.
#![cfg(test)]

mod common;

use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, HINT_LIFETIME, Key, Namespace, Policy};

const ENGINE: u64 = 1;
const OTHER_ENGINE: u64 = 2;

struct Host {
    cache: Cache,
    model: Namespace,
    now: Duration,
}

impl Host {
    fn new(policy: Policy, blocks: u32) -> Self {
        let mut cache = Cache::with_estimates(policy);
        cache.add_segment(blocks * 64);
        [ENGINE, OTHER_ENGINE].into_iter().for_each(|client| cache.add_client(client));
        Self { cache, model: namespace(1, &[64]), now: Duration::ZERO }
    }

    /// Looks up and stores a prompt, which is given as texts and their lengths in blocks.
    fn send(&mut self, texts: &[(u32, usize)]) -> Vec<Key> {
        let tokens = texts.iter().flat_map(|&(text, blocks)| std::iter::repeat_n(text, blocks));
        let (keys, Self { cache, model, now }) = (keys(&self.model, tokens), self);
        cache.lookup(&keys, *now);
        *now += HINT_LIFETIME;
        let grant = cache.begin_store(OTHER_ENGINE, model, 0, &model.digest, &keys, *now).unwrap();
        grant.lease.inspect(|&lease| cache.finish(OTHER_ENGINE, lease, true).unwrap());
        keys
    }

    fn send_and_keep(&mut self, texts: &[(u32, usize)]) -> Vec<Key> {
        let keys = self.send(texts);
        self.cache.mark_duplicates(ENGINE, &keys);
        keys
    }

    fn hits<const N: usize>(&self, prompts: [&[Key]; N]) -> [usize; N] {
        prompts.map(|keys| self.cache.leading_hits(keys))
    }
}

#[test]
fn duplicates_stay_while_there_is_room_and_then_go_first() {
    for policy in [Policy::Learned, Policy::Lru] {
        let mut host = Host::new(policy, 30);
        let oldest = host.send(&[(1, 10)]);
        let [first, second] = [2, 3].map(|text| host.send_and_keep(&[(text, 10)]));
        assert_eq!(host.hits([&oldest, &first, &second]), [10, 10, 10]);
        host.send(&[(4, 14)]);
        assert_eq!(host.hits([&oldest, &first, &second]), [10, 0, 6]);
    }
}

#[test]
fn a_block_is_no_duplicate_once_its_engine_evicts_it_resets_or_leaves() {
    let ends: [fn(&mut Cache, &[Key]); 3] = [
        |cache, keys| assert_eq!(cache.unmark_duplicates(ENGINE, keys, 10), 10),
        |cache, _| cache.forget_duplicates(ENGINE),
        |cache, _| cache.remove_client(ENGINE),
    ];
    for end in ends {
        let mut host = Host::new(Policy::Lru, 20);
        let (oldest, kept) = (host.send(&[(1, 10)]), host.send_and_keep(&[(2, 10)]));
        end(&mut host.cache, &kept);
        host.send(&[(3, 10)]);
        assert_eq!(host.hits([&oldest, &kept]), [0, 10]);
    }
}

#[test]
fn one_engines_eviction_leaves_anothers_claim() {
    let mut host = Host::new(Policy::Lru, 20);
    let (oldest, shared) = (host.send(&[(1, 10)]), host.send_and_keep(&[(2, 10)]));
    host.cache.mark_duplicates(OTHER_ENGINE, &shared);
    host.cache.unmark_duplicates(ENGINE, &shared, 10);
    host.send(&[(3, 10)]);
    assert_eq!(host.hits([&oldest, &shared]), [10, 0]);
}

#[test]
fn the_latest_new_prompt_stays_although_it_is_a_duplicate() {
    let mut host = Host::new(Policy::Lru, 20);
    let (oldest, _) = (host.send(&[(1, 10)]), host.send(&[(2, 10)]));
    let new = host.send_and_keep(&[(3, 10)]);
    host.send(&[(1, 10)]);
    assert_eq!(host.hits([&oldest, &new]), [10, 10]);
}

#[test]
fn a_prefix_that_many_requests_share_stays_until_they_stop() {
    let mut host = Host::new(Policy::Lru, 100);
    let shared = host.send_and_keep(&[(1, 20)]);
    (10..20).for_each(|text| _ = host.send_and_keep(&[(1, 20), (text, 5)]));
    (20..28).for_each(|text| _ = host.send(&[(text, 10)]));
    assert_eq!(host.hits([&shared]), [20]);
    assert!(!host.cache.would_drop_duplicates(&host.model, &shared));

    // The engine's own hits go on, but become a small share of all requests.
    for text in 100..400 {
        host.send(&[(20 + text % 8, 10)]);
    }
    host.send_and_keep(&[(1, 20)]);
    host.send(&[(2, 20)]);
    assert_eq!(host.hits([&shared]), [0]);
    assert!(host.cache.would_drop_duplicates(&host.model, &shared));
}

#[test]
fn short_branches_go_with_a_duplicate_prefix_and_long_ones_keep_it() {
    for (branch_blocks, left) in [(4, 0), (20, 64)] {
        let mut host = Host::new(Policy::Lru, 164 + branch_blocks as u32);
        let oldest = host.send(&[(9, 96)]);
        host.send(&[(1, 64), (2, branch_blocks)]);
        let document = host.send_and_keep(&[(1, 64)]);
        host.send(&[(1, 64), (3, 4)]);
        host.send(&[(4, 72)]);
        assert_eq!(host.hits([&document]), [left]);
        assert_eq!(host.hits([&oldest]) == [96], left == 0);
    }
}
