//! Follows the packs of one stretch of a chain, from each header to the next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kvcache_core::Key;

use super::Shared;
use super::format::{Header, Layout};
use super::store::{Body, PackStore};
use crate::remote::guard::GuardedClient;
use crate::remote::store::StoreResult;

/// How many small requests go out together, and count as one connection.
pub const PROBES_AT_ONCE: usize = 16;
/// The most names that one round of a walk tries.
pub const ROUND_MAX: usize = 128;
/// A search tries every key at once if following packs of at most this many blocks, one round trip
/// after another, would take longer than this. The first few packs show their size.
const SHORT_PACK_BLOCKS: usize = 32;
const FOLLOW_TIME_MAX: Duration = Duration::from_millis(400);
const FOLLOWED_PACKS_MIN: usize = 3;

/// What the store has under a pack's name.
#[derive(Clone)]
pub enum Probe {
    Pack(Arc<Header>),
    Absent,
    Damaged,
    Failed,
}

/// Which remembered headers stand for their packs without a request.
#[derive(Clone, Copy)]
pub enum Trust {
    All,
    Since(Instant),
}

/// What a walk does at a wanted block that it cannot find.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtGap {
    Stop,
    Continue,
}

/// A pack, with the positions in the chain of the blocks that it provides.
type Passed = (Range<usize>, Arc<Header>);

pub struct Walk {
    pub packs: Vec<Passed>,
    /// The position at which the walk ended, which may lie past the wanted blocks.
    pub end: usize,
    /// What the store has at that position, if the walk ended early.
    pub obstacle: Option<Probe>,
}

impl Walk {
    pub fn has_failed(&self) -> bool {
        matches!(self.obstacle, Some(Probe::Failed))
    }
}

pub struct Walker<'a, S> {
    pub shared: &'a Shared<S>,
    pub client: &'a Arc<GuardedClient<S>>,
    pub layout: &'a Layout,
    pub trust: Trust,
    /// No request starts after this time.
    pub deadline: Option<Instant>,
}

impl<S: PackStore> Walker<'_, S> {
    /// Finds the packs of the `wanted` blocks. The keys before them only lead the way.
    pub async fn walk(&self, chain: &[Key], wanted: Range<usize>, at_gap: AtGap) -> Walk {
        let (mut packs, mut at) = (Vec::new(), 0);
        // This has the answers for the positions from `at` on, where several were asked for.
        let (mut ahead, mut width) = (VecDeque::new(), 1);
        let mut round_trip = Duration::MAX;
        while at < wanted.end {
            let leads_the_way =
                |header: &Arc<Header>| at + header.matching(0, &chain[at..]) <= wanted.start;
            let known = self.remembered(&chain[at], Trust::All).filter(leads_the_way);
            if known.is_none() && ahead.is_empty() {
                let keys = chain[at..wanted.end].iter().take(width);
                let is_request = self.remembered(&chain[at], self.trust).is_none();
                let started = is_request.then(Instant::now);
                ahead.extend(join_all(keys.map(|key| self.probe(key))).await);
                round_trip = started.map_or(round_trip, |since| round_trip.min(since.elapsed()));
            }
            let probe = known.map(Probe::Pack).or(ahead.front().cloned()).unwrap_or(Probe::Failed);
            let is_gap = !matches!(probe, Probe::Pack(_)) && at >= wanted.start;
            let next = match probe {
                Probe::Pack(header) => {
                    let next = at + header.matching(0, &chain[at..]);
                    packs.push((at..next, header));
                    next
                }
                Probe::Absent | Probe::Damaged if at < wanted.start => {
                    let starts_pack =
                        |&at: &usize| self.remembered(&chain[at], Trust::All).is_some();
                    (at + 1..wanted.start).find(starts_pack).unwrap_or(wanted.start)
                }
                Probe::Absent | Probe::Damaged if at_gap == AtGap::Continue => at + 1,
                obstacle => return Walk { packs, end: at, obstacle: Some(obstacle) },
            };
            let left = wanted.end.saturating_sub(next);
            width = if is_gap || self.is_slow(&packs, left, round_trip) {
                ROUND_MAX
            } else if self.layout.is_sparse && next == at + 1 {
                // Sparse blocks that were generated one by one have a pack each.
                PROBES_AT_ONCE
            } else {
                1
            };
            ahead.drain(..ahead.len().min(next - at));
            at = next;
        }
        Walk { packs, end: at, obstacle: None }
    }

    /// Whether a request would wait too long for a walk that goes on in packs like these.
    fn is_slow(&self, packs: &[Passed], blocks_left: usize, round_trip: Duration) -> bool {
        let Some(latest) = packs.last_chunk::<FOLLOWED_PACKS_MIN>() else { return false };
        let size = latest.iter().map(|(blocks, _)| blocks.len()).sum::<usize>() / latest.len();
        let time = round_trip.checked_mul(blocks_left.div_ceil(size) as u32);
        self.deadline.is_some() && size <= SHORT_PACK_BLOCKS && time > Some(FOLLOW_TIME_MAX)
    }

    pub async fn probe(&self, first: &Key) -> Probe {
        match self.remembered(first, self.trust) {
            Some(header) => Probe::Pack(header),
            None => self.fetch(first).await,
        }
    }

    /// Asks the store, whatever is remembered.
    pub async fn fetch(&self, first: &Key) -> Probe {
        if self.is_late() {
            return Probe::Failed;
        }
        let (name, layout) = (self.layout.name(first), self.layout);
        let request = self.client.call(Duration::ZERO, PROBES_AT_ONCE, |store| {
            Box::pin(async {
                let Some(chunks) = store.open(&name, 0..layout.header_bytes_max()).await? else {
                    return Ok(Probe::Absent);
                };
                let mut body = Body::new(chunks, Duration::MAX);
                let probe = read_header(&mut body, layout, first).await?;
                body.close().await;
                Ok(probe)
            })
        });
        self.note(first, request.await.unwrap_or(Probe::Failed))
    }

    /// Remembers the store's answer. An intact header does not clear a pack of a known damage.
    pub fn note(&self, first: &Key, probe: Probe) -> Probe {
        let mut directory = self.shared.directory.lock();
        match &probe {
            Probe::Pack(_) if directory.is_damaged(self.layout, first) => return Probe::Damaged,
            Probe::Pack(header) => directory.remember(self.layout, Arc::clone(header)),
            Probe::Absent | Probe::Damaged => directory.forget(self.layout, first),
            Probe::Failed => {}
        }
        probe
    }

    pub fn remembered(&self, first: &Key, trust: Trust) -> Option<Arc<Header>> {
        let (header, seen) = self.shared.directory.lock().header(self.layout, first)?.clone();
        (!matches!(trust, Trust::Since(start) if seen < start)).then_some(header)
    }

    pub fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }

    /// Puts the known ancestors before `keys`. Also returns the position of the first of `keys`.
    pub fn with_ancestors(&self, keys: impl IntoIterator<Item = Key>) -> (Vec<Key>, usize) {
        let mut keys = keys.into_iter().peekable();
        let ancestors = |first| self.shared.directory.lock().ancestors(self.layout, first);
        let mut chain = keys.peek().map(ancestors).unwrap_or_default();
        let start = chain.len();
        chain.extend(keys);
        (chain, start)
    }
}

pub async fn read_header(body: &mut Body, layout: &Layout, first: &Key) -> StoreResult<Probe> {
    let header = Header::read(body, layout, first).await?;
    Ok(header.map_or(Probe::Damaged, |header| Probe::Pack(Arc::new(header))))
}
