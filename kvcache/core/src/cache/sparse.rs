//! Sparse blocks: those of a sliding window, or recurrent states. A hit needs only the last ones.
//!
//! Each is a chain of its own, so any of them can be stored or evicted without the others.

use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;
use std::time::Duration;

use super::Cache;
use crate::hbm::GpuId;
use crate::index::BlockId;
use crate::lease::{Access, Lease};
use crate::{ClientId, Error, Grant, Key, Namespace};

/// One kind of a model's cache, for one prompt.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    pub keys: &'a [Key],
    pub block_tokens: NonZeroU32,
    /// For sparse blocks, how many of a hit's last tokens it needs.
    pub reach_tokens: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Match {
    /// The longest hit that every part can serve.
    pub tokens: u64,
    /// For a chain, its leading hits, which may go further. For a sparse part, those in `tokens`.
    pub blocks: Vec<usize>,
}

/// The answer to a request to store sparse blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SparseGrant {
    /// `skipped` counts all that need no copy, up to the first block that found no room.
    pub grant: Grant,
    /// The blocks to copy, by their place in the request.
    pub places: Vec<u32>,
}

impl Wanted<'_> {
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
        let first = tokens.saturating_sub(self.reach_tokens.map_or(0, NonZeroU64::get));
        (first / self.size()) as usize..(tokens / self.size()) as usize
    }
}

impl Cache {
    /// The longest hit, of at most `max_tokens`, that ends where a block of each part does.
    /// Refreshes what it needs, and keeps that for a moment. `repeated` is as in `lookup_again`.
    pub fn match_parts(
        &mut self,
        parts: &[Wanted],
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
        let mut leading = |part: &Wanted| match part.reach_tokens {
            None => self.refresh_prefix(part.keys, now),
            Some(_) => part.keys.len(),
        };
        let mut blocks: Vec<_> = parts.iter().map(&mut leading).collect();
        let tokens =
            longest_with_windows(parts, &blocks, max_tokens, |_, key| self.hit(key).is_some());

        let hit = (tokens / first.size()) as usize;
        let node = chain.map(|keys| self.scorer.node_of_last(&keys[..hit]));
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

    /// The same hit if the blocks for which `is_below` holds, given their part, count too. It
    /// changes nothing.
    pub fn match_below(
        &self,
        parts: &[Wanted],
        max_tokens: u64,
        is_below: impl Fn(usize, &Key) -> bool,
    ) -> Match {
        let has = |part, key: &Key| is_below(part, key) || self.is_at_hand(key);
        let leading = |(index, part): (usize, &Wanted)| match part.reach_tokens {
            None => {
                let held = self.leading_hits(part.keys);
                held + part.keys[held..].iter().take_while(|key| has(index, key)).count()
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
            self.index.hold(id);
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
    /// `anchor` is a block, of any namespace, that they are of no use without. They are worth what
    /// it is, and are not taken if it is gone. The namespace's digest stands for none.
    pub fn begin_sparse_store(
        &mut self,
        client: ClientId,
        namespace: &Namespace,
        shard: usize,
        anchor: &Key,
        keys: &[Key],
        now: Duration,
    ) -> Result<SparseGrant, Error> {
        self.check_store(client, namespace, shard)?;
        let anchor = match self.index.find(anchor) {
            None if *anchor != namespace.digest => return Ok(SparseGrant::default()),
            anchor => anchor,
        };
        self.hints.expire(&mut self.index, now);
        let (claimed, reached) = self.claim_sparse(namespace, shard, anchor, keys);
        let (places, blocks): (Vec<_>, Vec<_>) = claimed.into_iter().unzip();
        let lease = Lease::sparse(Access::Store, blocks, shard);
        let grant = lease.map(|lease| self.grant(client, lease, None)).unwrap_or_default();
        Ok(SparseGrant { grant: Grant { skipped: reached - places.len(), ..grant }, places })
    }

    pub(super) fn hit(&self, key: &Key) -> Option<BlockId> {
        self.index.find(key).filter(|&id| self.index.get(id).is_complete())
    }
}

/// `leading` has the most blocks that each part can serve.
fn longest_with_windows(
    parts: &[Wanted],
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
