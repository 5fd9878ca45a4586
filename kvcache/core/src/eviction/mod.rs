//! What the blocks in the pool are worth keeping. docs/guides/sizing.md gives the method.

mod advisor;
mod habits;
mod hazard;
mod history;
mod ranking;
mod shadow;
mod trial;

use std::fmt;
use std::str::FromStr;

pub(crate) use advisor::Advisor;
pub(crate) use history::Place;
pub(crate) use ranking::{Rank, Ranking, Worth};
pub use trial::SizeEstimate;

/// Which block goes when the pool is full. Under either, tails go before heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// The one with the fewest expected hits for its time in the pool, wherever that beats LRU.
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
