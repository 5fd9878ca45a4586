//! Where the tokens of each request came from, as engines report it.

use std::collections::VecDeque;
use std::time::Duration;

use kvcache_core::Key;
use kvcache_proto::v1::{Outcome, TokenCounts};

/// A request is recent for this long, unless this many others have come since.
const RECENT: Duration = Duration::from_secs(15 * 60);
const REQUESTS_MAX: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Reported {
    pub at: Duration,
    pub namespace: Key,
    pub outcome: Outcome,
}

#[derive(Debug, Default)]
pub(crate) struct RequestLog {
    pub total: TokenCounts,
    /// The oldest is first.
    latest: VecDeque<Reported>,
}

impl RequestLog {
    pub fn add(&mut self, reported: Reported) {
        self.total.add(&reported.outcome);
        if self.latest.len() == REQUESTS_MAX {
            self.latest.pop_front();
        }
        self.latest.push_back(reported);
    }

    /// Every request that is remembered, however old, from the newest.
    pub fn latest(&self) -> impl Iterator<Item = &Reported> {
        self.latest.iter().rev()
    }

    pub fn recent(&self, now: Duration) -> impl Iterator<Item = &Reported> {
        self.latest().take_while(move |reported| reported.at + RECENT >= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_stops_being_recent_with_time_or_traffic_and_stays_in_the_total() {
        let mut log = RequestLog::default();
        let mut add = |seconds, count| {
            let at = Duration::from_secs(seconds);
            for _ in 0..count {
                log.add(Reported { at, namespace: [0; 32], outcome: Outcome::default() });
            }
            (log.recent(at).count(), log.total.requests)
        };
        assert_eq!([add(0, 2), add(900, 3), add(901, 0)], [(2, 2), (5, 5), (3, 5)]);
        assert_eq!(add(902, 10_000), (10_000, 10_005));
    }
}
