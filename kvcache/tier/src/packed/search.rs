//! Answers which blocks the store has, and keeps the packs that are in use from being evicted.

use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use kvcache_core::Key;

use super::store::PackStore;
use super::walk::{AtGap, PROBES_AT_ONCE, Probe, ROUND_MAX, Walk, Walker};
use crate::remote::value;
use crate::tier::Eviction;

/// How many packs one round of a search samples. The other headers come with their blocks.
const PACK_SAMPLES: usize = 8;
const TOUCHES_AT_ONCE: usize = 64;

/// How many leading blocks of a chain the store has.
#[derive(Clone, Copy)]
struct Prefix {
    end: usize,
    /// If not, a call failed or time ran out, and the store may have more.
    is_exact: bool,
}

impl<S: PackStore> Walker<'_, S> {
    pub async fn count_prefix(&self, keys: &[Key]) -> usize {
        let mut count = 0;
        // A prompt that an earlier release began may go on in packs, and the other way round.
        while let rest @ [first, ..] = &keys[count..] {
            // Both formats are asked at once, so that a miss takes one round trip.
            let first = std::slice::from_ref(first);
            let (packed, single) = tokio::join!(self.packed_prefix(rest), self.singles(first));
            let is_single = match &rest[packed.end..] {
                [] => None,
                _ if packed.end == 0 => single,
                next => self.singles(&next[..1]).await,
            };
            count += packed.end;
            if is_single != Some(vec![true]) {
                break;
            }
            let are_present = |keys: Vec<Key>| async move { self.singles(&keys).await };
            count += 1 + sample_prefix(&keys[count + 1..], PROBES_AT_ONCE, are_present).await.end;
        }
        count
    }

    /// Of recurrent states, it may leave out those before the last one that it finds.
    pub async fn contains(&self, keys: &[Key]) -> Vec<bool> {
        let latest_states = if self.layout.is_state { PROBES_AT_ONCE } else { keys.len() };
        let (earlier, latest) = keys.split_at(keys.len().saturating_sub(latest_states));
        let latest = self.in_either_format(latest).await;
        let earlier = match latest.contains(&true) {
            true => vec![false; earlier.len()],
            false => self.in_either_format(earlier).await,
        };
        [earlier, latest].concat()
    }

    async fn in_either_format(&self, keys: &[Key]) -> Vec<bool> {
        let mut found = self.locate(keys, AtGap::Continue).await.found;
        let absent = Vec::from_iter((0..keys.len()).filter(|&index| !found[index]));
        let ask = |indices: &[usize]| {
            let asked = Vec::from_iter(indices.iter().map(|&index| keys[index]));
            async move { self.singles(&asked).await.unwrap_or(vec![false; asked.len()]) }
        };
        let answers = join_all(Vec::from_iter(absent.chunks(PROBES_AT_ONCE).map(ask))).await;
        absent.into_iter().zip(answers.concat()).for_each(|(index, has)| found[index] = has);
        found
    }

    /// Returns the blocks that are in no pack, or `None` if a call failed. A block that an earlier
    /// release stored by itself is thus packed once it is used.
    pub async fn touch(&self, keys: &[Key]) -> Option<Vec<Key>> {
        if S::TUNING.eviction == Eviction::ByAge && !self.layout.is_sparse {
            // The first pack is the oldest, so it is checked however lately it was seen.
            self.fetch(&self.with_ancestors([*keys.first()?]).0[0]).await;
            let kept = Some(self.packed_prefix(keys).await).filter(|prefix| prefix.is_exact)?;
            // The blocks after a lost one are about as old, so the writer checks each of them.
            return Some(keys[kept.end..].to_vec());
        }
        let at_gap = if self.layout.is_sparse { AtGap::Continue } else { AtGap::Stop };
        let Located { found, packs, has_failed } = self.locate(keys, at_gap).await;
        if S::TUNING.eviction == Eviction::ByLastUse {
            // The first pack is touched last, since the others are useless without it.
            let names = Vec::from_iter(packs.iter().rev().map(|first| self.layout.name(first)));
            for names in names.chunks(TOUCHES_AT_ONCE) {
                self.client.call(Duration::ZERO, 1, |store| store.touch(names)).await?;
            }
        }
        let lost = keys.iter().zip(found).filter(|(_, is_found)| !is_found);
        (!has_failed).then(|| lost.map(|(key, _)| *key).collect())
    }

    async fn packed_prefix(&self, keys: &[Key]) -> Prefix {
        let (chain, start) = self.with_ancestors(keys.iter().copied());
        let result = |end: usize, is_exact| Prefix { end: end.saturating_sub(start), is_exact };
        let first = self.walk(&chain, start..chain.len().min(start + 1), AtGap::Stop).await;
        if first.end <= start {
            return result(start, !first.has_failed());
        }
        let mut stretches = self.stretches(&chain);
        let mut is_exact = true;
        // Eviction by last use can leave a gap anywhere, so then every pack must be asked for.
        // Otherwise samples find the last stretch, and only that one is followed to its end.
        if S::TUNING.eviction == Eviction::ByAge {
            let later = Vec::from_iter(stretches[1..].iter().map(|stretch| chain[stretch.start]));
            let begun = sample_prefix(&later, PACK_SAMPLES, |keys| self.packs(keys)).await;
            let last = stretches[begun.end].clone();
            stretches.truncate(begun.end);
            let directory = self.shared.directory.lock();
            stretches.retain(|own| directory.is_any_missing(self.layout, &chain[own.clone()]));
            stretches.push(last);
            is_exact = begun.is_exact;
        }
        let (mut walks, mut end) = (self.walk_all(&chain, start, stretches, AtGap::Stop), start);
        while let Some((stretch, walk)) = walks.next().await {
            end = stretch.start + walk.end;
            if walk.obstacle.is_some() {
                return result(end, !walk.has_failed());
            }
        }
        result(end, is_exact)
    }

    /// Follows every stretch. The keys need not all be consecutive.
    async fn locate(&self, keys: &[Key], at_gap: AtGap) -> Located {
        let runs = {
            let directory = self.shared.directory.lock();
            let parent = |key: &Key| directory.parent(self.layout, key);
            Vec::from_iter(
                keys.chunk_by(|before, key| parent(key).is_none_or(|own| own == *before)),
            )
        };
        let mut located = Located::default();
        for run in runs {
            let (chain, start) = self.with_ancestors(run.iter().copied());
            let mut found = vec![false; chain.len()];
            let mut walks = self.walk_all(&chain, start, self.stretches(&chain), at_gap);
            while let Some((stretch, walk)) = walks.next().await {
                located.has_failed |= walk.has_failed();
                for (blocks, header) in walk.packs {
                    found[stretch.clone()][blocks].fill(true);
                    located.packs.push(header.keys[0]);
                }
            }
            located.found.extend(&found[start..]);
        }
        located
    }

    /// Cuts a chain at its boundaries.
    fn stretches(&self, chain: &[Key]) -> Vec<Range<usize>> {
        let pieces = chain.chunk_by(|_, key| !self.layout.is_boundary(key));
        let place = |end: &mut usize, piece: &[Key]| {
            *end += piece.len();
            Some(*end - piece.len()..*end)
        };
        pieces.scan(0, place).collect()
    }

    /// Walks several stretches at once, and gives the results in order.
    fn walk_all<'a>(
        &'a self,
        chain: &'a [Key],
        start: usize,
        stretches: Vec<Range<usize>>,
        at_gap: AtGap,
    ) -> BoxStream<'a, (Range<usize>, Walk)> {
        let walk = move |stretch: Range<usize>| async move {
            let wanted = start.saturating_sub(stretch.start)..stretch.len();
            let walk = self.walk(&chain[stretch.clone()], wanted, at_gap).await;
            (stretch, walk)
        };
        stream::iter(stretches).map(walk).buffered(ROUND_MAX).boxed()
    }

    /// Says for each key whether a pack starts with it.
    async fn packs(&self, keys: Vec<Key>) -> Option<Vec<bool>> {
        let answer = |probe| match probe {
            Probe::Failed => None,
            probe => Some(matches!(probe, Probe::Pack(_))),
        };
        join_all(keys.iter().map(|key| self.probe(key))).await.into_iter().map(answer).collect()
    }

    /// Says for each key whether version 1 has an object for its block.
    async fn singles(&self, keys: &[Key]) -> Option<Vec<bool>> {
        if self.is_late() {
            return None;
        }
        let names = Vec::from_iter(keys.iter().map(|key| value::name(&self.layout.digest, key)));
        self.client.call(Duration::ZERO, 1, |store| store.have_singles(&names)).await
    }
}

#[derive(Default)]
struct Located {
    found: Vec<bool>,
    /// The first key of each pack that holds the blocks or leads to them, in the chain's order.
    packs: Vec<Key>,
    has_failed: bool,
}

/// Finds the end of the leading keys that are present, from evenly spaced samples.
async fn sample_prefix<F>(
    keys: &[Key],
    samples: usize,
    are_present: impl Fn(Vec<Key>) -> F,
) -> Prefix
where
    F: Future<Output = Option<Vec<bool>>>,
{
    // The answer is always in `low..=high`.
    let (mut low, mut high) = (0, keys.len());
    while low < high {
        let (span, count) = (high - low, samples.min(high - low));
        let positions = Vec::from_iter((1..=count).map(|n| low + n * span / count - 1));
        let asked = Vec::from_iter(positions.iter().map(|&position| keys[position]));
        let Some(answers) = are_present(asked).await else { break };
        let present = answers.iter().take_while(|&&has| has).count();
        low = positions[..present].last().map_or(low, |last| last + 1);
        high = positions.get(present).copied().unwrap_or(high);
    }
    Prefix { end: low, is_exact: low == high }
}
