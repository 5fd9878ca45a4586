//! Sparse blocks: those of a sliding window, or recurrent states. A hit needs only the last ones.
//!
//! Each is a chain of its own, so any of them can be stored or evicted without the others.

use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;
use std::time::Duration;

use super::Cache;
use crate::ids::{BlockId, GpuId};
use crate::lease::{Access, Lease};
use crate::{ClientId, Error, Grant, Key, Namespace};

/// One kind of a model's cache, for one prompt.
#[derive(Clone, Copy, Debug)]
pub struct PromptPart<'a> {
    pub keys: &'a [Key],
    pub block_tokens: NonZeroU32,
    /// For sparse blocks, how many of a hit's last tokens it needs.
    pub reach_tokens: Option<NonZeroU64>,
    /// The prompt is cut into chunks of `reach_tokens`, and a hit needs only its unfinished chunk.
    pub is_chunked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Match {
    /// The longest hit that every part can serve.
    pub tokens: u64,
    /// For each part, the leading blocks that need no store. For a chain, those are all its leading
    /// hits, which may go past `tokens`. For a sparse part, they are the blocks in `tokens`.
    pub blocks: Vec<usize>,
}

impl<'a> PromptPart<'a> {
    /// A part of which a hit needs every block.
    pub fn chain(keys: &'a [Key], block_tokens: NonZeroU32) -> Self {
        Self { keys, block_tokens, reach_tokens: None, is_chunked: false }
    }

    fn size(&self) -> u64 {
        self.block_tokens.get().into()
    }

    /// The blocks that a hit of `tokens` needs.
    pub fn needed(&self, tokens: u64) -> Range<usize> {
        let window = self.window(tokens);
        if self.reach_tokens.is_some() { window } else { 0..window.end }
    }

    /// The sparse blocks that a hit of `tokens` needs.
    fn window(&self, tokens: u64) -> Range<usize> {
        let first = match self.reach_tokens {
            Some(chunk) if self.is_chunked => tokens - tokens % chunk,
            reach => tokens.saturating_sub(reach.map_or(0, NonZeroU64::get)),
        };
        (first / self.size()) as usize..(tokens / self.size()) as usize
    }
}

impl Cache {
    /// The longest hit, of at most `max_tokens`, that ends on a block boundary of every part. Marks
    /// its blocks as used, and protects them with hints. See `lookup_again` for `repeated`.
    pub fn match_parts(
        &mut self,
        parts: &[PromptPart],
        max_tokens: u64,
        repeated: bool,
        now: Duration,
    ) -> Match {
        let Some(first) = parts.first() else { return Match::default() };
        let chain = first.reach_tokens.is_none().then_some(first.keys);
        match chain {
            None => self.scorer.fall_back_to_lru(),
            Some(keys) if !repeated => self.observe(keys, now),
            Some(_) => {}
        }
        let mut leading = |part: &PromptPart| match part.reach_tokens {
            None => self.refresh_prefix(part.keys, now),
            Some(_) => part.keys.len(),
        };
        let mut blocks: Vec<_> = parts.iter().map(&mut leading).collect();
        let tokens =
            longest_with_windows(parts, &blocks, max_tokens, |_, key| self.hit(key).is_some());

        let hit = (tokens / first.size()) as usize;
        let has_sparse_part = parts.iter().any(|part| part.reach_tokens.is_some());
        let node =
            chain.filter(|_| has_sparse_part).map(|keys| self.scorer.node_of_last(&keys[..hit]));
        for (part, blocks) in
            parts.iter().zip(&mut blocks).filter(|(p, _)| p.reach_tokens.is_some())
        {
            let window = part.window(tokens);
            *blocks = window.end;
            let needed: Vec<_> = part.keys[window].iter().filter_map(|k| self.hit(k)).collect();
            for &id in &needed {
                node.inspect(|&node| self.index.get_mut(id).history_node = node);
                self.index.touch(id);
            }
            self.hints.add_sparse(&mut self.index, needed, now);
        }
        self.count_lookup(first.keys.len(), hit);
        Match { tokens, blocks }
    }

    /// Finds the longest hit from the blocks for which `has(part, key)` is true, which it must be
    /// for every hit in the pool. This changes nothing.
    pub fn match_with(
        &self,
        parts: &[PromptPart],
        max_tokens: u64,
        has: impl Fn(usize, &Key) -> bool,
    ) -> Match {
        let leading = |(index, part): (usize, &PromptPart)| match part.reach_tokens {
            None => {
                let in_pool = self.leading_hits(part.keys);
                in_pool + part.keys[in_pool..].iter().take_while(|key| has(index, key)).count()
            }
            Some(_) => part.keys.len(),
        };
        let mut blocks: Vec<_> = parts.iter().enumerate().map(leading).collect();
        let tokens = longest_with_windows(parts, &blocks, max_tokens, has);
        for (part, blocks) in parts.iter().zip(&mut blocks) {
            part.reach_tokens.inspect(|_| *blocks = part.window(tokens).end);
        }
        Match { tokens, blocks }
    }

    /// Leases one shard of as many leading sparse blocks as are hits, for reading.
    pub fn begin_sparse_load(
        &mut self,
        gpu: Option<GpuId>,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        keys: &[Key],
    ) -> Result<Grant, Error> {
        let known = self.check_request(client, namespace, shard)?;
        let own = |&id: &BlockId| Some(self.index.get(id).namespace) == known;
        // Repeated keys must not make a lease larger than the pool.
        let hits = keys.iter().take(self.index.len()).map_while(|key| self.hit(key).filter(own));
        let blocks: Vec<_> = hits.collect();
        for &id in &blocks {
            self.index.add_ref(id);
            self.index.touch(id);
        }
        let Some(lease) = Lease::sparse(Access::Load, blocks, shard) else {
            return Ok(Grant::default());
        };
        self.hints.note_load(&mut self.index, lease.tip, shard);
        Ok(self.grant(client, lease, gpu))
    }

    /// Leases one shard of those sparse blocks that lack it, for writing.
    ///
    /// `anchor` is a block, of any namespace, without which they are useless. They get its score,
    /// and are not stored if it is gone. The namespace's digest means that there is no anchor.
    pub fn begin_sparse_store(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        anchor: &Key,
        keys: &[Key],
        now: Duration,
    ) -> Result<Grant, Error> {
        self.check_store(client, namespace, shard)?;
        let anchor = match self.index.find(anchor) {
            None if *anchor != namespace.digest => return Ok(Grant::default()),
            anchor => anchor,
        };
        self.hints.expire(&mut self.index, now);
        let (claimed, reached) = self.claim_sparse(namespace, shard, anchor, keys);
        let (places, blocks): (Vec<_>, Vec<_>) = claimed.into_iter().unzip();
        let lease = Lease::sparse(Access::Store, blocks, shard);
        let grant = lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default();
        Ok(Grant { skipped: reached - places.len(), places, ..grant })
    }
}

/// Steps back from the longest possible hit until every sparse part has its window. `leading` has
/// the most blocks that each part can serve.
fn longest_with_windows(
    parts: &[PromptPart],
    leading: &[usize],
    max_tokens: u64,
    is_hit: impl Fn(usize, &Key) -> bool,
) -> u64 {
    let Some(unit) = parts.iter().try_fold(1, |unit, part| lcm(unit, part.size())) else {
        return 0;
    };
    let ends = parts.iter().zip(leading).map(|(part, &blocks)| blocks as u64 * part.size());
    // Each part's blocks from here to the end of its window are hits, so none is probed twice.
    let mut checked = vec![usize::MAX; parts.len()];
    let mut tokens = ends.fold(max_tokens, u64::min) / unit * unit;
    'search: while tokens > 0 {
        for (index, (part, checked)) in parts.iter().zip(&mut checked).enumerate() {
            let window = part.window(tokens);
            *checked = window.end.min(*checked);
            while *checked > window.start {
                *checked -= 1;
                if !is_hit(index, &part.keys[*checked]) {
                    tokens = *checked as u64 * part.size() / unit * unit;
                    continue 'search;
                }
            }
        }
        break;
    }
    tokens
}

fn lcm(a: u64, b: u64) -> Option<u64> {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).checked_mul(b)
}
