//! What the cache remembers of missing prompts, and the hints that users give it.
#![cfg(test)]

mod common;

use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, Key, Namespace, Policy};

const CLIENT: u64 = 1;
const BLOCK_BYTES: u32 = 64;
const POOL_BLOCKS: usize = 200;
const LONG: Duration = Duration::from_secs(3600);
const POLICIES: [Policy; 2] = [Policy::Lru, Policy::Learned];

struct Traffic {
    cache: Cache,
    now: Duration,
    last_text: u32,
}

fn model() -> Namespace {
    namespace(1, &[BLOCK_BYTES])
}

/// A prompt of runs of blocks, each given as a text and a length.
fn prompt(runs: &[(u32, usize)]) -> Vec<Key> {
    keys(&model(), runs.iter().flat_map(|&(text, blocks)| std::iter::repeat_n(text, blocks)))
}

impl Traffic {
    fn new(policy: Policy, pool_blocks: usize) -> Self {
        let mut cache = Cache::with_estimates(policy);
        cache.add_segment(pool_blocks as u32 * BLOCK_BYTES);
        cache.add_client(CLIENT);
        Self { cache, now: Duration::ZERO, last_text: 1000 }
    }

    fn look_up(&mut self, keys: &[Key]) -> usize {
        self.now += Duration::from_secs(2);
        self.cache.expire(self.now);
        self.cache.lookup(keys, self.now)
    }

    fn store(&mut self, keys: &[Key]) {
        let (model, cache) = (model(), &mut self.cache);
        let grant = cache.begin_store(CLIENT, &model, 0, &model.digest, keys, self.now).unwrap();
        grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    }

    fn send(&mut self, keys: &[Key]) -> usize {
        let hit = self.look_up(keys);
        self.store(keys);
        hit
    }

    fn send_retained(&mut self, keys: &[Key], time: Duration, owner: u64) {
        self.look_up(keys);
        self.cache.retain(keys, time, owner, self.now);
        self.store(keys);
    }

    fn finish(&mut self, keys: &[Key]) {
        self.send(keys);
        self.cache.retain(keys, Duration::ZERO, 0, self.now);
    }

    /// Sends new prompts of ten blocks, each twice, so that either policy wants them.
    fn flood(&mut self, blocks: usize) {
        for _ in 0..blocks / 10 {
            self.last_text += 1;
            (0..2).for_each(|_| _ = self.send(&prompt(&[(self.last_text, 10)])));
        }
    }
}

#[test]
fn a_prompt_is_recalled_as_far_as_it_was_seen_and_stored() {
    let mut traffic = Traffic::new(Policy::Lru, POOL_BLOCKS);
    traffic.send(&prompt(&[(1, 4)]));
    (0..2).for_each(|_| _ = traffic.look_up(&prompt(&[(1, 4), (2, 6)])));
    let recall = |runs| {
        let found = traffic.cache.recall(&model(), &prompt(runs));
        (found.stored_blocks, found.seen_blocks)
    };
    assert_eq!(recall(&[(1, 4), (2, 9)]), (4, 10));
    assert_eq!(recall(&[(1, 4), (2, 2), (3, 5)]), (4, 6));
    assert_eq!(recall(&[(1, 3), (3, 5)]), (3, 3));
    assert_eq!(recall(&[(3, 5)]), (0, 0));
}

#[test]
fn the_pool_that_would_have_kept_a_prompt_does_and_a_smaller_one_does_not() {
    let run = |pool_blocks| {
        let (mut traffic, keys) = (Traffic::new(Policy::Lru, pool_blocks), prompt(&[(1, 30)]));
        traffic.flood(300);
        traffic.send(&keys);
        traffic.flood(700);
        let bytes = traffic.cache.pool_bytes();
        let needed = traffic.cache.recall(&model(), &keys).pool_scale.times(bytes);
        (traffic.cache.leading_hits(&keys), needed as usize / BLOCK_BYTES as usize)
    };
    assert_eq!(run(POOL_BLOCKS), (0, 730));
    assert_eq!([run(730).0, run(729).0], [30, 29]);
}

#[test]
fn a_clear_is_recalled_until_the_prompt_is_used_again() {
    let (mut traffic, keys) = (Traffic::new(Policy::Lru, POOL_BLOCKS), prompt(&[(1, 4)]));
    traffic.send(&keys);
    traffic.cache.note_cleared(model().digest);
    assert!(traffic.cache.recall(&model(), &keys).was_cleared);
    traffic.send(&keys);
    assert!(!traffic.cache.recall(&model(), &keys).was_cleared);
}

#[test]
fn a_retained_context_outlasts_a_flood_until_its_time_is_up() {
    for policy in POLICIES {
        let mut traffic = Traffic::new(policy, POOL_BLOCKS);
        let (plain, retained) = (prompt(&[(1, 20)]), prompt(&[(2, 20)]));
        traffic.flood(400);
        traffic.send(&plain);
        traffic.send_retained(&retained, Duration::from_secs(1000), 0);
        traffic.cache.mark_duplicates(CLIENT, &retained);
        traffic.flood(2000);
        assert_eq!([&plain, &retained].map(|own| traffic.cache.leading_hits(own)), [0, 20]);
        traffic.flood(2000);
        assert_eq!(traffic.cache.leading_hits(&retained), 0, "{policy}");
    }
}

#[test]
fn one_owner_neither_takes_more_than_the_share_nor_displaces_another() {
    for policy in POLICIES {
        let (mut traffic, modest) = (Traffic::new(policy, POOL_BLOCKS), prompt(&[(1, 10)]));
        traffic.send_retained(&modest, LONG, 1);
        let greedy: Vec<_> = (2..40).map(|text| prompt(&[(text, 10)])).collect();
        greedy.iter().for_each(|keys| traffic.send_retained(keys, LONG, 2));
        traffic.send_retained(&prompt(&[(99, POOL_BLOCKS / 4 + 1)]), LONG, 3);
        traffic.flood(2000);
        let kept: Vec<_> = greedy.iter().map(|keys| traffic.cache.leading_hits(keys)).collect();
        assert_eq!(kept[34..], [10; 4], "{policy}");
        assert_eq!(kept.iter().sum::<usize>(), 40, "{policy}");
        assert_eq!(traffic.cache.leading_hits(&modest), 10);
        assert_eq!(traffic.cache.leading_hits(&prompt(&[(99, 1)])), 0);
    }
}

#[test]
fn the_turns_of_a_context_count_once_toward_the_share() {
    let (mut traffic, other) = (Traffic::new(Policy::Lru, POOL_BLOCKS), prompt(&[(1, 10)]));
    traffic.send_retained(&other, LONG, 0);
    for turn in 1..=9 {
        // The next turn leaves out the last block, as a chat template does with reasoning.
        traffic.send_retained(&prompt(&[(2, 20 + turn), (3, 1)]), LONG, 0);
    }
    traffic.flood(1000);
    assert_eq!(traffic.cache.leading_hits(&other), 10);
    assert_eq!(traffic.cache.leading_hits(&prompt(&[(2, 29), (3, 1)])), 30);
}

#[test]
fn a_finished_context_goes_first_but_not_the_prefix_that_others_use() {
    for policy in POLICIES {
        let mut traffic = Traffic::new(policy, POOL_BLOCKS);
        let (oldest, other) = (prompt(&[(9, 130)]), prompt(&[(1, 10), (2, 10)]));
        traffic.send(&oldest);
        traffic.send(&other);
        traffic.send_retained(&prompt(&[(1, 10), (3, 20)]), LONG, 0);
        traffic.store(&prompt(&[(1, 10), (3, 22)])); // The reply.
        let last_turn = prompt(&[(1, 10), (3, 40)]);
        traffic.finish(&last_turn);
        traffic.flood(50);
        let hits = [&oldest, &other, &last_turn].map(|own| traffic.cache.leading_hits(own));
        assert_eq!(hits, [130, 20, 10], "{policy}");
        assert_eq!(traffic.cache.unmark_duplicates(CLIENT, &last_turn, 40), 50);
    }
}

#[test]
fn nobody_can_finish_what_another_has_sent() {
    let theirs = [(1, 20), (2, 20)];
    for attempt in [&theirs[..], &[(1, 20)], &[(1, 20), (2, 10), (3, 10)], &[(1, 20), (2, 30)]] {
        let (mut traffic, oldest) = (Traffic::new(Policy::Lru, POOL_BLOCKS), prompt(&[(9, 150)]));
        traffic.send(&oldest);
        traffic.send(&prompt(&theirs));
        traffic.finish(&prompt(attempt));
        traffic.flood(60);
        assert_eq!(traffic.cache.leading_hits(&prompt(&theirs)), 40);
        assert_eq!(traffic.cache.leading_hits(&oldest), 100);
    }
}

#[test]
fn a_document_that_was_sent_alone_stays_when_a_conversation_about_it_is_finished() {
    let (mut traffic, document) = (Traffic::new(Policy::Lru, POOL_BLOCKS), prompt(&[(1, 20)]));
    traffic.send(&prompt(&[(9, 150)]));
    traffic.send(&document);
    for turn in 1..3 {
        traffic.send(&prompt(&[(1, 20), (2, 10 * turn)]));
        traffic.store(&prompt(&[(1, 20), (2, 10 * turn + 2)]));
    }
    traffic.finish(&prompt(&[(1, 20), (2, 30)]));
    traffic.flood(60);
    assert_eq!(traffic.cache.leading_hits(&prompt(&[(1, 20), (2, 30)])), 20);
    assert_eq!(traffic.cache.leading_hits(&prompt(&[(9, 150)])), 120);
}

#[test]
fn many_small_contexts_of_one_owner_do_not_end_anothers_large_one() {
    let (mut traffic, large) = (Traffic::new(Policy::Lru, 20_000), prompt(&[(1, 3_000)]));
    traffic.send_retained(&large, 24 * LONG, 1);
    (2..1100).for_each(|text| traffic.send_retained(&prompt(&[(text, 1)]), LONG, 2));
    (0..3).for_each(|text| _ = traffic.send(&prompt(&[(5_000 + text, 10_000)])));
    assert_eq!(traffic.cache.leading_hits(&large), 3_000);
}

#[test]
fn a_finished_context_that_comes_back_is_an_ordinary_one() {
    let (mut traffic, keys) = (Traffic::new(Policy::Lru, POOL_BLOCKS), prompt(&[(1, 40)]));
    traffic.send(&prompt(&[(9, 160)]));
    traffic.finish(&keys);
    assert_eq!(traffic.send(&keys), 40);
    traffic.flood(60);
    assert_eq!(traffic.cache.leading_hits(&keys), 40);
}
