//! Sums the causes of misses, and says what to do about each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use kvcache_core::ByteSize;
use kvcache_proto::v1::{Cause, Miss, Outcome};

/// The advised pool would have kept this share of the evicted tokens.
const KEPT_SHARE: f64 = 0.9;

/// The cause of the most tokens is first.
pub(crate) fn of<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> Vec<Cause> {
    let mut by_reason = BTreeMap::<&str, Vec<&Miss>>::new();
    for miss in outcomes.flat_map(|outcome| &outcome.misses) {
        by_reason.entry(&miss.reason).or_default().push(miss);
    }
    let mut causes = Vec::from_iter(by_reason.into_iter().map(|(reason, own)| sum(reason, own)));
    causes.sort_by_key(|cause| Reverse(cause.tokens));
    causes
}

fn sum(reason: &str, mut misses: Vec<&Miss>) -> Cause {
    let (tokens, requests) = (misses.iter().map(|miss| miss.tokens).sum(), misses.len() as u64);
    let mut cause = Cause { reason: reason.into(), tokens, requests, ..Cause::default() };
    if reason == "changed_prefix" {
        let typical = quantile(&mut misses, 0.5, |miss| (miss.at, miss.changed_tokens));
        (cause.at, cause.changed_tokens) = typical.unwrap_or_default();
    } else {
        misses.retain(|miss| miss.pool_bytes > 0);
        cause.pool_bytes = quantile(&mut misses, KEPT_SHARE, |miss| miss.pool_bytes).unwrap_or(0);
    }
    Cause { advice: advice(&cause), ..cause }
}

/// The least value that is enough for that `share` of the missed tokens.
fn quantile<T: Ord>(misses: &mut [&Miss], share: f64, value: fn(&Miss) -> T) -> Option<T> {
    misses.sort_unstable_by_key(|miss| value(miss));
    let mut left = share * misses.iter().map(|miss| miss.tokens as f64).sum::<f64>();
    let enough = misses.iter().find(|miss| {
        left -= miss.tokens as f64;
        left <= 0.0
    });
    enough.map(|miss| value(miss))
}

fn advice(&Cause { ref reason, at, changed_tokens, pool_bytes, .. }: &Cause) -> String {
    const MOVE: &str = "Move the changing text to the end.";
    match reason.as_str() {
        "changed_prefix" if at == 0 => {
            format!("Their first {changed_tokens} tokens change. {MOVE}")
        }
        "changed_prefix" => {
            format!("About {changed_tokens} tokens change after their first {at}. {MOVE}")
        }
        "evicted" if pool_bytes > 0 => format!(
            "The cache had no room for them. A pool of {} would have kept 90% or more of them \
             (modelled): use `kvcache resize`, or add a disk tier.",
            ByteSize(pool_bytes)
        ),
        "evicted" => "They were evicted long ago, or lost when the daemon restarted. A disk tier \
                      would keep them."
            .into(),
        "cleared" => {
            "`kvcache clear` dropped them. They hit once they have been sent again.".into()
        }
        "not_stored" => "They were sent before, but not stored. Look for `kvcache_store: false`, \
                         the role `kv_consumer`, and requests that were aborted or still running."
            .into(),
        "no_state" => "The model's window or recurrent state was not kept where they end. It is \
                       kept from now on; if this persists, grow the pool."
            .into(),
        "slower_than_compute" => "A lower tier had them, but reads more slowly than the engine \
                                  computes. Use a faster tier, or a larger pool."
            .into(),
        "unavailable" => "A daemon or a tier did not answer, or a load failed. See \
                          `kvcache status` and the engine's log."
            .into(),
        "uncacheable" => "Their requests may not use the cache, as when they ask for the prompt's \
                          logprobs. See the engine's log."
            .into(),
        "partial_block" => {
            "They come after a prompt's last whole block, which is always computed. \
                            Nothing can be done."
                .into()
        }
        _ => "No recent prompt had them, so no cache could have. `kvcache warm` can send known \
              documents ahead of time."
            .into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(misses: impl IntoIterator<Item = Miss>) -> Vec<Cause> {
        let each =
            misses.into_iter().map(|miss| Outcome { misses: vec![miss], ..Outcome::default() });
        of(Vec::from_iter(each).iter())
    }

    fn miss(reason: &str, tokens: u64) -> Miss {
        Miss { reason: reason.into(), tokens, ..Miss::default() }
    }

    #[test]
    fn the_largest_cause_is_first_and_its_advice_fits_most_of_its_tokens() {
        let evicted = |(tokens, gibibytes): (u64, u64)| Miss {
            pool_bytes: gibibytes << 30,
            ..miss("evicted", tokens)
        };
        let changed = |(tokens, at, changed_tokens)| Miss {
            at,
            changed_tokens,
            ..miss("changed_prefix", tokens)
        };
        let evicted = [(5, 900), (60, 2), (35, 8), (50, 0)].map(evicted);
        let changed = [(10, 64, 8), (10, 64, 8), (300, 0, 16)].map(changed);
        let found = causes(evicted.into_iter().chain(changed).chain([miss("new", 1)]));
        let sums = Vec::from_iter(found.iter().map(|c| (c.reason.as_str(), c.tokens, c.requests)));
        assert_eq!(sums, [("changed_prefix", 320, 3), ("evicted", 150, 4), ("new", 1, 1)]);
        assert!(found[0].advice.starts_with("Their first 16 tokens change."));
        assert!(found[1].advice.contains("A pool of 8 GiB"));
    }

    #[test]
    fn every_reason_has_advice_of_its_own() {
        let all = causes(kvcache_proto::MISS_REASONS.map(|reason| miss(reason, 1)));
        let advice = std::collections::BTreeSet::from_iter(all.iter().map(|cause| &cause.advice));
        assert_eq!(advice.len(), kvcache_proto::MISS_REASONS.len());
    }
}
