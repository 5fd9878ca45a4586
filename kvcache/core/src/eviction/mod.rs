//! Decides which blocks to evict when the pool is full, and whether a new block is admitted.
//!
//! LRU gets no hits once a cycle of prompts is larger than the pool, and it gives a prompt that
//! never returns as much room as a live conversation. The learned policy instead predicts when each
//! block will be used again, and evicts the block with the lowest *score*: the hits that it can
//! expect for each unit of time that it stays in the pool. A new block is declined if every block
//! that could make room for it has a higher score.
//!
//! Each lookup passes through these modules, which `scorer` ties together:
//!
//! - `history` adds the prompt to a radix tree of recent prompts, evicted ones included.
//! - `features` describes each node of that tree, such as by how many turns its conversation has
//!   had.
//! - `hazard` learns from sampled blocks how likely a reuse is at each age, given those features,
//!   and computes a score from that.
//! - `duel` replays the prompt on two simulated caches (`ghost`), one for each policy. The real
//!   pool evicts in LRU order unless the learned order has had more hits lately.
//!
//! Three rules stand above the scores. `window` keeps the latest new prompts. `retention` keeps the
//! contexts that users say will come back, and those that they call finished go first. Next go
//! blocks that an engine has too, unless one of those two keeps them or `popularity` finds them
//! widely shared.
//!
//! The index keeps its evictable blocks in a `Ranking`, by score. Nothing here affects what a hit
//! returns: a wrong prediction costs only hits. docs/guides/sizing.md has modelled hit rates.

mod duel;
mod features;
mod ghost;
mod hazard;
mod history;
mod popularity;
mod ranking;
mod recency;
mod retention;
mod scorer;
mod window;

use std::fmt;
use std::str::FromStr;

pub use duel::SizeEstimate;
pub(crate) use history::NodeId;
pub(crate) use ranking::{Rank, Ranking, Score};
pub use scorer::Recollection;
pub(crate) use scorer::Scorer;

/// Chooses the block to evict. Under either policy, a prompt's later blocks go before its earlier
/// ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Evicts the block with the lowest score, and falls back to LRU while LRU would hit more.
    #[default]
    Learned,
    Lru,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown policy {0:?}: use learned or lru")]
pub struct UnknownPolicy(String);

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, UnknownPolicy> {
        let named = |policy: &Self| name.trim().eq_ignore_ascii_case(&policy.to_string());
        [Self::Learned, Self::Lru].into_iter().find(named).ok_or_else(|| UnknownPolicy(name.into()))
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Learned => "learned",
            Self::Lru => "lru",
        })
    }
}
