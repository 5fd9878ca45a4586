//! Compares the learned policy with LRU on seeded workloads.
#![cfg(test)]

mod common;

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use common::{keys, namespace};
use fastrand::Rng;
use kvcache_core::{Cache, Key, Namespace, Policy, PromptPart};

const CLIENT: u64 = 1;
const BLOCK_BYTES: u32 = 64;
const GAP: Duration = Duration::from_secs(2);

type Prompt = Vec<Key>;

fn model() -> Namespace {
    namespace(1, &[BLOCK_BYTES])
}

/// The first `blocks` blocks of a text that shares no prefix with any other text.
fn prompt(text: u32, blocks: usize) -> Prompt {
    keys(&model(), std::iter::repeat_n(text, blocks))
}

/// Looks a prompt up and stores it. Returns its hit.
fn send(cache: &mut Cache, keys: &[Key], now: Duration) -> usize {
    let (model, hit) = (model(), cache.lookup(keys, now));
    let grant = cache.begin_store(CLIENT, &model, 0, &model.digest, keys, now).unwrap();
    grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    hit
}

fn serve(mut cache: Cache, pool_blocks: u32, prompts: &[Prompt]) -> Cache {
    cache.add_segment(pool_blocks * BLOCK_BYTES);
    cache.add_client(CLIENT);
    (0..).zip(prompts).for_each(|(turn, keys)| _ = send(&mut cache, keys, GAP * turn));
    cache
}

fn hit_percent(policy: Policy, pool_blocks: u32, prompts: &[Prompt]) -> f64 {
    let counters = serve(Cache::new(policy), pool_blocks, prompts).usage().counters;
    100.0 * counters.hit_blocks as f64 / counters.looked_up_blocks as f64
}

fn cycle(texts: u32, blocks: usize, passes: u32) -> Vec<Prompt> {
    (0..texts * passes).map(|turn| prompt(turn % texts, blocks)).collect()
}

/// Requests for documents, of which a few are far more popular than the rest.
fn skewed(random: &mut Rng) -> Vec<Prompt> {
    let texts = (0..3000).map(|_| 2000f64.powf(random.f64()) as u32);
    texts.map(|text| prompt(text, 4 + text as usize % 24)).collect()
}

/// Conversations that grow with each turn and then end, among prompts that never come back.
fn chats(random: &mut Rng) -> Vec<Prompt> {
    let mut open: Vec<_> = (0..40).map(|text| (text, 8)).collect();
    let mut turn = |fresh| {
        let chat = &mut open[random.usize(..40)];
        match random.u8(..20) {
            0..8 => return prompt(fresh, random.usize(4..60)),
            8 => *chat = (fresh, 8),
            _ => chat.1 += random.usize(1..4),
        }
        prompt(chat.0, chat.1)
    };
    (100..3100).map(&mut turn).collect()
}

/// A small working set that drifts over time, which is the best case for LRU.
fn moving(random: &mut Rng) -> Vec<Prompt> {
    (0..3000).map(|turn| prompt(turn / 8 + random.u32(..12), 16)).collect()
}

#[test]
fn a_cycle_of_twice_the_pool_hits_where_lru_never_does() {
    for (texts, blocks) in [(16, 64), (64, 16), (256, 8)] {
        let (prompts, pool) = (cycle(texts, blocks, 20), texts * blocks as u32 / 2);
        assert_eq!(hit_percent(Policy::Lru, pool, &prompts), 0.0);
        let learned = hit_percent(Policy::Learned, pool, &prompts);
        assert!(learned >= 40.0, "{texts} prompts of {blocks} blocks: {learned}");
    }
}

#[test]
fn the_learned_policy_is_never_half_a_point_below_lru() {
    for (number, workload) in [skewed, chats, moving].into_iter().enumerate() {
        let prompts = workload(&mut Rng::with_seed(7));
        for pool in [256, 1024, 4096, 32_768] {
            let [lru, learned] =
                [Policy::Lru, Policy::Learned].map(|policy| hit_percent(policy, pool, &prompts));
            assert!(learned >= lru - 0.5, "workload {number}, {pool} blocks: {learned} and {lru}");
        }
    }
}

#[test]
fn conversations_are_kept_over_prompts_that_never_return() {
    let prompts = chats(&mut Rng::with_seed(7));
    let [lru, learned] =
        [Policy::Lru, Policy::Learned].map(|policy| hit_percent(policy, 1024, &prompts));
    assert!(learned >= lru + 5.0, "{learned} and {lru}");
}

#[test]
fn a_new_prompt_hits_when_it_is_sent_again_soon() {
    let (history, mut hits) = (chats(&mut Rng::with_seed(7)), 0);
    let mut cache = serve(Cache::default(), 1024, &history[..1000]);
    // By its score alone, a new prompt gets little room.
    let large = [0, 1].map(|_| send(&mut cache, &prompt(30_000, 512), GAP * 1000));
    assert!(large[1] < 256, "{large:?}");
    for (trial, others) in (0..).zip(history[1000..].chunks(50)) {
        let (new, now) =
            (prompt(10_000 + trial, 4 + 3 * trial as usize), GAP * (1000 + 52 * trial));
        send(&mut cache, &new, now);
        // A small prompt outlasts another new one too.
        if new.len() <= 8 {
            send(&mut cache, &prompt(20_000 + trial, 8), now);
        }
        hits += usize::from(send(&mut cache, &new, now + GAP) == new.len());
        (2..).zip(others).for_each(|(turn, keys)| _ = send(&mut cache, keys, now + GAP * turn));
    }
    assert_eq!((hits, cache.usage().leader), (40, Policy::Learned));
}

#[test]
fn a_working_set_that_has_ended_is_evicted() {
    let mut prompts = cycle(64, 16, 20);
    let before = serve(Cache::default(), 512, &prompts).usage().counters.hit_blocks;
    prompts.extend((0..800).map(|turn| prompt(1000 + turn % 16, 16)));
    let after = serve(Cache::default(), 512, &prompts).usage().counters.hit_blocks;
    assert!(after - before >= 650 * 16, "{} prompts of 800 hit", (after - before) / 16);
}

fn part(keys: &[Key], reach: u64) -> PromptPart<'_> {
    PromptPart { reach_tokens: NonZeroU64::new(reach), ..PromptPart::chain(keys, NonZeroU32::MIN) }
}

#[test]
fn a_model_without_a_chain_puts_lru_in_charge() {
    let mut cache = serve(Cache::default(), 512, &cycle(64, 16, 5));
    assert_eq!(cache.usage().leader, Policy::Learned);
    cache.match_parts(&[part(&prompt(0, 4), 1)], 4, false, GAP * 400);
    assert_eq!(cache.usage().leader, Policy::Lru);
}

#[test]
fn estimates_allow_for_the_room_that_sparse_blocks_take() {
    let (full, window) = (model(), namespace(2, &[BLOCK_BYTES]));
    // Each prompt takes 32 blocks, so the cycle fits only in twice the pool.
    let mut cache = serve(Cache::with_estimates(Policy::Lru), 256, &[]);
    for turn in 0..120 {
        let (chain, sparse) = (prompt(turn % 12, 16), keys(&window, [turn % 12; 16]));
        let now = GAP * turn;
        cache.match_parts(&[part(&chain, 0), part(&sparse, 16)], 16, false, now);
        let grant = cache.begin_store(CLIENT, &full, 0, &full.digest, &chain, now).unwrap();
        grant.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
        let found = cache.begin_sparse_store(CLIENT, &window, 0, &chain[15], &sparse, now).unwrap();
        found.lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
    }
    let hits: Vec<_> = cache.usage().estimates.iter().map(|e| e.hit_blocks / 16).collect();
    assert_eq!(hits, [0, 0, 108, 108]);
}

#[test]
fn a_repeated_lookup_is_not_recorded_in_the_history() {
    let mut cache = serve(Cache::with_estimates(Policy::Learned), 64, &[prompt(0, 8)]);
    let before = cache.usage().estimates;
    assert_eq!(cache.lookup_again(&prompt(0, 8), GAP), 8);
    assert_eq!(cache.usage().estimates, before);
}

#[test]
fn estimates_match_real_pools_of_those_sizes() {
    let prompts = chats(&mut Rng::with_seed(3));
    for (policy, points) in [(Policy::Lru, 0.1), (Policy::Learned, 2.0)] {
        let estimates = serve(Cache::with_estimates(policy), 1024, &prompts).usage().estimates;
        assert_eq!(estimates.iter().map(|e| e.scale).collect::<Vec<_>>(), [0.5, 1.0, 2.0, 4.0]);
        for estimate in estimates {
            let real = hit_percent(policy, (1024.0 * estimate.scale) as u32, &prompts);
            let estimated = 100.0 * estimate.hit_blocks as f64 / estimate.looked_up_blocks as f64;
            assert!((estimated - real).abs() <= points, "{policy}, {estimate:?}: {real}");
        }
    }
}

#[test]
fn the_history_is_bounded_in_blocks_and_in_prompts() {
    for (texts, blocks, most) in [(300, 4096, 1 << 20), (40_000, 1, 1 << 15)] {
        let prompts = cycle(texts, blocks, 1);
        let remembered = serve(Cache::default(), 64, &prompts).usage().remembered_blocks;
        assert!((most / 2..=most).contains(&remembered), "{remembered}");
    }
}
