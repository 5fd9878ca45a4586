//! Carries a lookup on into the lower tiers, and starts to read what it finds there.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{Key, Match, Namespace, Wanted};
use kvcache_proto::v1;
use kvcache_storage::remote::Remote;

use super::{Lower, fetch};
use crate::state::State;

/// Less than a client waits for any call.
const REMOTE_PATIENCE: Duration = Duration::from_millis(1500);
/// Both rates are rough, and a load leaves the GPU to other requests.
const RECOMPUTE_MARGIN_SECONDS: f64 = 0.1;
/// Sparse blocks are looked for this many questions back from the longest possible hit.
const SPARSE_QUESTIONS: usize = 8;
/// Bounds the memory of a hit that waits to be touched in the remote store.
const WINDOW_BLOCKS_KEPT: usize = 256;

pub(crate) struct Search<'a> {
    pub parts: &'a [Wanted<'a>],
    /// That of each part.
    pub namespaces: &'a [Namespace],
    pub max_tokens: u64,
    pub options: &'a v1::Deeper,
}

/// Extends `in_dram`. Also returns whether the remote tier may extend it further.
pub(crate) async fn deepen(
    state: &Arc<State>,
    search: &Search<'_>,
    in_dram: Match,
) -> (Match, bool) {
    let (tiers, Search { parts, max_tokens, options, .. }) = (&state.tiers, search);
    let Some(nearest) = tiers.each().next() else {
        return (in_dram, false);
    };
    let mut remote = tiers.readable_remote();
    let most = state.cache.lock().match_below(parts, *max_tokens, |_, _| true);
    let mut hit = in_dram;
    if hit.tokens < most.tokens {
        let on_disk = search.longest(state, |_, _| false);
        let tokens = on_disk.tokens;
        hit = search.choose(nearest, hit, on_disk, !options.search_remote);
        // A longer hit would need those blocks too.
        remote = remote.filter(|_| hit.tokens >= tokens);
    }
    if let Some(tier) = remote.filter(|_| options.search_remote && hit.tokens < most.tokens) {
        let found = tokio::time::timeout(REMOTE_PATIENCE, search.ask(state, tier)).await;
        if let Ok(found) = found {
            hit = search.choose(tier, hit, found, true);
        }
    }
    if hit.tokens > 0 {
        *tiers.last_hit.lock() = Some(Instant::now());
    }
    search.prefetch(state, &hit);
    if !options.search_remote {
        search.refresh(state, &hit);
    }
    let is_unsearched = remote.is_some() && !options.search_remote && hit.tokens < most.tokens;
    (hit, is_unsearched)
}

impl Search<'_> {
    /// With DRAM, the disk and the blocks for which `is_remote` holds.
    fn longest(&self, state: &State, is_remote: impl Fn(usize, &Key) -> bool) -> Match {
        let cache = state.cache.lock();
        let admitted: Vec<_> = self.namespaces.iter().map(|own| cache.admits(own)).collect();
        state.tiers.with_disk(&Vec::from_iter(self.namespaces), |on_disk| {
            cache.match_below(self.parts, self.max_tokens, |part, key| {
                admitted[part] && (on_disk(part, key) || is_remote(part, key))
            })
        })
    }

    async fn ask(&self, state: &State, tier: &Lower) -> Match {
        let (near, mut found) = (self.longest(state, |_, _| false), HashSet::<Key>::new());
        let Some(remote) = tier.remote() else { return near };
        let mut tokens = self.max_tokens;
        let each = || self.parts.iter().zip(self.namespaces).zip(&near.blocks);
        for ((part, namespace), &held) in
            each().filter(|((part, _), _)| part.reach_tokens.is_none())
        {
            let more = remote.leading(&namespace.digest, &part.keys[held..]).await;
            found.extend(&part.keys[held..held + more]);
            tier.forget_misses(&part.keys[held..held + more]);
            tokens = tokens.min((held + more) as u64 * u64::from(part.block_tokens.get()));
        }
        for ((part, namespace), _) in each().filter(|((part, _), _)| part.reach_tokens.is_some()) {
            if tokens > near.tokens {
                let present = sparse_blocks(remote, part, namespace, near.tokens..tokens).await;
                tier.forget_misses(&present);
                found.extend(present);
            }
        }
        self.longest(state, |_, key| found.contains(key))
    }

    /// `far`, unless the engine would compute what it adds to `near` sooner than `tier` reads it.
    fn choose(&self, tier: &Lower, near: Match, far: Match, is_counted: bool) -> Match {
        let Some(tokens) = far.tokens.checked_sub(near.tokens).filter(|&tokens| tokens > 0) else {
            return if far.tokens == near.tokens { far } else { near };
        };
        let bytes = |(part, namespace): (&Wanted, &Namespace)| {
            let (had, needed) = (part.needed(near.tokens), part.needed(far.tokens));
            (needed.end - needed.start.max(had.end)) as f64 * namespace.block_bytes() as f64
        };
        let bytes: f64 = self.parts.iter().zip(self.namespaces).map(bytes).sum();
        let computing = tokens as f64 / self.options.prefill_tokens_per_second;
        let is_slower = self.options.prefill_tokens_per_second > 0.0
            && tier
                .read_rate()
                .is_some_and(|rate| bytes / rate > computing + RECOMPUTE_MARGIN_SECONDS);
        let blocks = u64::from(is_counted) * tokens / u64::from(self.parts[0].block_tokens.get());
        let mut totals = tier.totals.lock();
        *if is_slower { &mut totals.bypassed_blocks } else { &mut totals.hit_blocks } += blocks;
        if is_slower { near } else { far }
    }

    /// As far as the pool will keep them. A load streams the rest.
    fn prefetch(&self, state: &Arc<State>, hit: &Match) {
        for (part, namespace) in self.parts.iter().zip(self.namespaces) {
            let (mut cache, keys) = (state.cache.lock(), &part.keys[part.needed(hit.tokens)]);
            let fills = match part.reach_tokens {
                _ if state.tiers.is_paused() => return,
                None => cache.begin_chain_fill(namespace, keys, false, state.uptime()),
                Some(_) => cache.begin_sparse_fill(namespace, keys, state.uptime()),
            };
            fetch::start(state, namespace, fills);
        }
    }

    /// Tells each tier of the hit, and writes to it what it should have of that and lacks.
    fn refresh(&self, state: &Arc<State>, hit: &Match) {
        let each = self.parts.iter().zip(self.namespaces);
        let windows = each.filter(|(part, _)| part.reach_tokens.is_some()).map(|(part, own)| {
            let keys = &part.keys[part.needed(hit.tokens)];
            (own.digest, keys[keys.len().saturating_sub(WINDOW_BLOCKS_KEPT)..].to_vec())
        });
        let tip = self.parts.first().and_then(|part| part.keys[part.needed(hit.tokens)].last());
        state.tiers.note_use(tip, windows);
        let publish = self.options.publish && state.tiers.remote.is_some();
        for (part, namespace) in self.parts.iter().zip(self.namespaces) {
            let keys = &part.keys[part.needed(hit.tokens)];
            let is_sparse = part.reach_tokens.is_some();
            if keys.is_empty() || !(publish || state.tiers.disk.is_some()) {
                continue;
            }
            let (state, namespace, keys) = (Arc::clone(state), namespace.clone(), keys.to_vec());
            tokio::spawn(async move {
                if publish {
                    send_to_remote(&state, &namespace, &keys, is_sparse).await;
                }
                let Some(tier) = state.tiers.disk.as_ref().filter(|tier| tier.can_write()) else {
                    return;
                };
                let Some(disk) = tier.disk() else { return };
                let mut absent = disk.refresh(namespace.into(), keys).await;
                let mut cache = state.cache.lock();
                absent.retain(|key| cache.has(key));
                tier.enqueue(&mut cache, &absent);
            });
        }
    }
}

/// Those that the store has, of the last blocks that a hit within `tokens` could need.
async fn sparse_blocks(
    remote: &Remote,
    part: &Wanted<'_>,
    namespace: &Namespace,
    tokens: std::ops::Range<u64>,
) -> Vec<Key> {
    let last =
        part.needed(tokens.end.min(part.keys.len() as u64 * u64::from(part.block_tokens.get())));
    let first = last.start.saturating_sub(SPARSE_QUESTIONS * remote.keys_in_a_question());
    let keys = &part.keys[first.max(part.needed(tokens.start).start).min(last.end)..last.end];
    let present = remote.has_each(&namespace.digest, keys).await;
    keys.iter().zip(present).filter(|(_, present)| *present).map(|(key, _)| *key).collect()
}

async fn send_to_remote(state: &Arc<State>, namespace: &Namespace, keys: &[Key], is_sparse: bool) {
    let Some(tier) = state.tiers.readable_remote() else { return };
    let Some(remote) = tier.remote() else { return };
    let sent = if is_sparse { 0 } else { remote.leading(&namespace.digest, keys).await };
    if sent < keys.len() {
        // Some may be only on the disk.
        fetch::bring_into_pool(state, namespace, keys).await;
        tier.enqueue(&mut state.cache.lock(), &keys[sent..]);
    }
}
