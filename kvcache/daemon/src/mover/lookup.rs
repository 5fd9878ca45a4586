//! Finds a prompt's longest hit in any tier, and starts to read what is not in the pool.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kvcache_core::{Cache, Key, Match, Namespace, PromptPart, TierSet};
use kvcache_proto::v1::{Explanation, TierRun};
use parking_lot::Mutex;

use super::read;
use super::refresh::{self, HitPart};
use crate::state::State;
use crate::state::lower_tier::LowerTier;

/// This is less than the time after which a client gives up its session.
const SHARED_TIER_TIMEOUT: Duration = Duration::from_millis(1500);
/// Reading may be this much slower than computing: both rates are rough, and a load leaves the GPU
/// free for other requests.
const RECOMPUTE_MARGIN_SECONDS: f64 = 0.1;
/// The most queries that a shared tier gets for one sparse part, back from the longest possible
/// hit.
const SPARSE_QUERIES_MAX: usize = 8;

pub(crate) struct Query<'a> {
    pub parts: &'a [PromptPart<'a>],
    pub max_tokens: u64,
    /// The request has been looked up before, so eviction must not count it again.
    pub repeated: bool,
    /// If this is `None`, only the pool is searched.
    pub tiers: Option<TierOptions>,
}

pub(crate) struct TierOptions {
    /// The namespace of each part.
    pub namespaces: Vec<Namespace>,
    /// How fast the engine computes a prompt, or zero if that is unknown.
    pub prefill_tokens_per_second: f64,
    /// Set in a prompt's second call, which waits for shared tiers and is not counted as a lookup.
    pub search_shared: bool,
    /// Set if another host waits for these blocks to be in the shared tiers.
    pub publish: bool,
    /// How many leading blocks the engine has itself, if it reports its duplicates.
    pub engine_blocks: Option<usize>,
}

pub(crate) enum Answer {
    Final(Match),
    /// A shared tier has not been asked, and may have more.
    MayGrow(Match),
}

/// Only a lookup that goes below the pool is explained.
pub(crate) async fn look_up(
    state: &Arc<State>,
    query: &Query<'_>,
) -> (Answer, Option<Explanation>) {
    let explanation = Mutex::default();
    let search = query.tiers.as_ref().map(|options| Search { state, query, options, explanation });
    let answer = match &search {
        Some(search) if search.options.search_shared => Answer::Final(search.in_all_tiers().await),
        _ => first_call(state, query, search.as_ref()),
    };
    (answer, search.map(Search::explain))
}

fn first_call(state: &Arc<State>, query: &Query<'_>, search: Option<&Search>) -> Answer {
    let (&Query { parts, max_tokens, repeated, .. }, started) = (query, Instant::now());
    if let Some(recorder) = state.recorder.as_ref().filter(|_| !repeated) {
        recorder.record(&parts[0], query.tiers.as_ref().map(|options| &options.namespaces[0]));
    }
    let mut cache = state.cache.lock();
    search.filter(|_| !repeated).inspect(|search| search.recall(&cache));
    let in_pool = cache.match_parts(parts, max_tokens, repeated, state.uptime());
    search.inspect(|search| search.note_run("dram", &in_pool));
    let answer = match search.filter(|_| !state.tiers.is_empty()) {
        None => Answer::Final(in_pool),
        Some(search) => {
            search.note_prompt(&in_pool);
            let answer = search.on_this_host(&cache, in_pool);
            let (Answer::Final(hit) | Answer::MayGrow(hit)) = &answer;
            search.start_reads(&mut cache, hit);
            refresh::after_hit(state, &search.needed(hit), search.options.publish);
            answer
        }
    };
    if let (Some(search), Answer::Final(hit) | Answer::MayGrow(hit)) = (search, &answer) {
        search.note_hit(&mut cache, hit);
    }
    state.stats.lock().time("lookup", started.elapsed());
    answer
}

/// Whether the engine may put off storing the prompt until it evicts it. A lower tier should have
/// every block, so with one that is never so.
pub(crate) fn drops_duplicates(state: &State, query: &Query<'_>) -> bool {
    query.tiers.as_ref().is_some_and(|options| {
        options.engine_blocks.is_some()
            && state.tiers.is_empty()
            && state.cache.lock().would_drop_duplicates(&options.namespaces[0], query.parts[0].keys)
    })
}

/// A lookup that goes below the pool.
struct Search<'a> {
    state: &'a Arc<State>,
    query: &'a Query<'a>,
    options: &'a TierOptions,
    explanation: Mutex<Explanation>,
}

impl<'a> Search<'a> {
    /// Notes what eviction's history has of the prompt, before this lookup is added to that.
    fn recall(&self, cache: &Cache) {
        let (part, mut explanation) = (&self.query.parts[0], self.explanation.lock());
        let recalled = cache.recall(&self.options.namespaces[0], part.keys);
        let tokens = |blocks: usize| blocks as u64 * u64::from(part.block_tokens.get());
        explanation.seen_tokens = tokens(recalled.seen_blocks);
        explanation.stored_tokens = tokens(recalled.stored_blocks);
        explanation.cleared = recalled.was_cleared;
        // The learned policy can evict what LRU would keep, and then it takes more room to keep it.
        let missing = recalled.stored_blocks.saturating_sub(cache.leading_hits(part.keys)) as u64;
        let missing_bytes = missing.saturating_mul(self.options.namespaces[0].block_footprint());
        let at_least = cache.pool_bytes().saturating_add(missing_bytes);
        explanation.pool_bytes = recalled.pool_scale.times(cache.pool_bytes()).max(at_least);
    }

    /// Tells the tiers of the prompt, since they may have to find or store what the pool lacks.
    fn note_prompt(&self, in_pool: &Match) {
        for (part, namespace) in self.query.parts.iter().zip(&self.options.namespaces) {
            let needed = part.needed(in_pool.tokens);
            let from = if part.reach_tokens.is_some() { needed.start } else { needed.end };
            self.state.tiers.iter().for_each(|tier| tier.note_prompt(namespace, part.keys, from));
        }
    }

    /// Notes that with this tier, the hit has grown to `hit`.
    fn note_run(&self, tier: &str, hit: &Match) {
        let runs = &mut self.explanation.lock().tiers;
        if hit.tokens > runs.last().map_or(0, |run| run.end_tokens) {
            runs.push(TierRun { tier: tier.into(), end_tokens: hit.tokens });
        }
    }

    /// Tells the history that the hit has been stored, unless [`Self::recall`] found that it knows.
    fn note_hit(&self, cache: &mut Cache, hit: &Match) {
        let (first, blocks) = (&self.query.parts[0], hit.blocks[0]);
        let tokens = blocks as u64 * u64::from(first.block_tokens.get());
        if tokens > self.explanation.lock().stored_tokens {
            cache.note_hit(&first.keys[..blocks]);
        }
    }

    fn explain(self) -> Explanation {
        let (state, explanation) = (self.state, self.explanation.into_inner());
        Explanation {
            tier_is_down: explanation.tier_is_down
                || state.tiers.iter().any(|tier| !tier.can_read()),
            prefill_tokens_per_second: state
                .notes
                .lock()
                .prefill_rate(&self.options.namespaces[0].digest),
            ..explanation
        }
    }

    /// Extends a hit with each local tier in turn, using the cache's listings and no I/O.
    fn on_this_host(&self, cache: &Cache, mut hit: Match) -> Answer {
        let (tiers, Query { parts, max_tokens, .. }) = (&self.state.tiers, self.query);
        let longest_possible = cache.match_with(parts, *max_tokens, |_, _| true).tokens;
        let mut searched = TierSet::NONE;
        // The first tier gets a turn even if it is shared, since that turn also finds the blocks
        // that are staged or still being read.
        for tier in tiers.iter().filter(|tier| tier.id == 0 || !tier.is_shared()) {
            if hit.tokens == longest_possible {
                break;
            }
            searched = if tier.can_read() { searched.with(tier.id) } else { searched };
            let longer = self.longest(cache, searched, &HashSet::new());
            if !self.is_worth_reading(tier, &hit, &longer) {
                // A hit in a slower tier would need these blocks too.
                return Answer::Final(hit);
            }
            hit = longer;
            self.note_run(tier.name(), &hit);
        }
        let may_grow = hit.tokens < longest_possible && tiers.shared().any(LowerTier::can_read);
        if may_grow { Answer::MayGrow(hit) } else { Answer::Final(hit) }
    }

    /// Serves a prompt's second call: it repeats the local search, and then asks the shared tiers.
    async fn in_all_tiers(&self) -> Match {
        let (state, mut found) = (self.state, HashSet::new());
        let answer = {
            let cache = state.cache.lock();
            let in_memory = self.longest(&cache, TierSet::NONE, &found);
            self.note_run("dram", &in_memory);
            self.on_this_host(&cache, in_memory)
        };
        let may_grow = matches!(answer, Answer::MayGrow(_));
        let (Answer::Final(mut hit) | Answer::MayGrow(mut hit)) = answer;
        let deadline = tokio::time::Instant::now() + SHARED_TIER_TIMEOUT;
        for tier in Vec::from_iter(state.tiers.shared().filter(|tier| may_grow && tier.can_read()))
        {
            let Ok(keys) = tokio::time::timeout_at(deadline, self.ask(tier, &hit)).await else {
                self.explanation.lock().tier_is_down = true;
                break;
            };
            tier.forget_misses(&keys);
            found.extend(keys);
            let longer = self.longest(&state.cache.lock(), state.tiers.readable(), &found);
            if !self.is_worth_reading(tier, &hit, &longer) {
                break;
            }
            hit = longer;
            self.note_run(tier.name(), &hit);
        }
        let mut cache = state.cache.lock();
        self.start_reads(&mut cache, &hit);
        self.note_hit(&mut cache, &hit);
        hit
    }

    /// The longest hit from memory, the listings of `tiers`, and the keys `found` in shared tiers.
    fn longest(&self, cache: &Cache, tiers: TierSet, found: &HashSet<Key>) -> Match {
        let namespaces = &self.options.namespaces;
        let can_enter_pool: Vec<_> = namespaces.iter().map(|own| cache.admits(own)).collect();
        cache.match_with(self.query.parts, self.query.max_tokens, |part, key| {
            if can_enter_pool[part] {
                cache.is_on_host(&namespaces[part], key, tiers) || found.contains(key)
            } else {
                cache.is_in_memory(key)
            }
        })
    }

    /// Returns the keys that a shared tier has, of those that could extend `hit`.
    async fn ask(&self, tier: &LowerTier, hit: &Match) -> Vec<Key> {
        let (mut found, mut tokens) = (Vec::new(), self.query.max_tokens);
        let parts = || self.query.parts.iter().zip(&self.options.namespaces).zip(&hit.blocks);
        // The chains come first, since they limit where sparse blocks are of any use.
        for ((part, namespace), &known) in parts() {
            if part.reach_tokens.is_none() {
                let end = known + tier.backend.count_prefix(namespace, &part.keys[known..]).await;
                found.extend(&part.keys[known..end]);
                tokens = tokens.min(end as u64 * u64::from(part.block_tokens.get()));
            }
        }
        let sparse =
            parts().filter(|((part, _), _)| part.reach_tokens.is_some() && tokens > hit.tokens);
        let ask = |((part, namespace), _): ((&'a PromptPart, &'a Namespace), _)| async move {
            let lookback = tier.profile.keys_per_query.saturating_mul(SPARSE_QUERIES_MAX);
            let keys = sparse_candidates(part, hit.tokens..tokens, lookback);
            let present = tier.backend.contains(namespace, keys).await;
            Vec::from_iter(keys.iter().zip(present).filter(|(_, has)| *has).map(|(key, _)| *key))
        };
        found.extend(join_all(Vec::from_iter(sparse.map(ask))).await.concat());
        found
    }

    /// Whether `tier` reads what `longer` adds to `hit` about as fast as the engine computes it.
    /// Also counts those blocks as the tier's hits, or as bypassed.
    fn is_worth_reading(&self, tier: &LowerTier, hit: &Match, longer: &Match) -> bool {
        let Some(tokens) = longer.tokens.checked_sub(hit.tokens) else { return false };
        let bytes = |(part, namespace): (&PromptPart, &Namespace)| {
            let (had, needed) = (part.needed(hit.tokens), part.needed(longer.tokens));
            (needed.end - needed.start.max(had.end)) as f64 * namespace.block_bytes() as f64
        };
        let bytes: f64 = self.query.parts.iter().zip(&self.options.namespaces).map(bytes).sum();
        let prefill_rate = self.options.prefill_tokens_per_second;
        let seconds_max = tokens as f64 / prefill_rate + RECOMPUTE_MARGIN_SECONDS;
        let is_too_slow =
            prefill_rate > 0.0 && tier.read_rate().is_some_and(|rate| bytes / rate > seconds_max);
        let blocks = tokens / u64::from(self.query.parts[0].block_tokens.get());
        // A prompt's first call has counted its local hits already.
        if tier.is_shared() || !self.options.search_shared {
            let mut totals = tier.totals.lock();
            *if is_too_slow { &mut totals.bypassed_blocks } else { &mut totals.hit_blocks } +=
                blocks;
        }
        if is_too_slow {
            self.explanation.lock().bypassed_tokens = longer.tokens;
        }
        !is_too_slow
    }

    /// Starts to read the hit into the pool, as far as eviction admits it. The load reads the rest
    /// through the staging area.
    fn start_reads(&self, cache: &mut Cache, hit: &Match) {
        let (state, now) = (self.state, self.state.uptime());
        if hit.tokens > 0 {
            *state.tiers.last_hit.lock() = Some(Instant::now());
        }
        if state.tiers.is_paused() || state.tiers.is_empty() || self.would_read_duplicates(cache) {
            return;
        }
        for HitPart { namespace, keys, is_sparse } in self.needed(hit) {
            let (fills, _) = cache.with_eviction_limit(keys.len(), |cache| match is_sparse {
                true => cache.begin_sparse_fill(namespace, keys, now),
                false => cache.begin_chain_fill(namespace, keys, false, now),
            });
            read::start(state, namespace, fills);
        }
    }

    /// Whether the pool's next block is one that the engine has, and that the pool would not keep.
    fn would_read_duplicates(&self, cache: &Cache) -> bool {
        let keys = self.query.parts[0].keys;
        self.options.engine_blocks.is_some_and(|blocks| blocks > cache.leading_hits(keys))
            && cache.would_drop_duplicates(&self.options.namespaces[0], keys)
    }

    /// The blocks that the hit needs from each part.
    fn needed(&self, hit: &Match) -> Vec<HitPart<'a>> {
        let parts = self.query.parts.iter().zip(&self.options.namespaces);
        let needed = parts.map(|(part, namespace)| HitPart {
            namespace,
            keys: &part.keys[part.needed(hit.tokens)],
            is_sparse: part.reach_tokens.is_some(),
        });
        needed.collect()
    }
}

/// The sparse blocks that a hit with a length in `tokens` could need, at most `lookback` blocks
/// before those of the longest such hit.
fn sparse_candidates<'a>(part: &PromptPart<'a>, tokens: Range<u64>, lookback: usize) -> &'a [Key] {
    let all_tokens = part.keys.len() as u64 * u64::from(part.block_tokens.get());
    let last = part.needed(tokens.end.min(all_tokens));
    let first = last.start.saturating_sub(lookback).max(part.needed(tokens.start).start);
    &part.keys[first.min(last.end)..last.end]
}
