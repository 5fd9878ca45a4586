//! The results, as `--json` prints them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::arm::Arm;
use super::script::{Phase, Step};
use super::sizes::EngineCache;
use crate::bench::stats::{Estimate, SAMPLES_MIN};
use crate::endpoint::Answer;

#[derive(Serialize)]
pub struct Report {
    pub workload: String,
    pub prompt_tokens: u64,
    /// How many of a trace's prompts were cut to `prompt_tokens`.
    pub cut_prompts: usize,
    pub engine_cache: EngineCache,
    pub servers: Vec<Server>,
    /// With two servers: the first's time over the second's, for the same request.
    pub speedups: Vec<Speedup>,
}

#[derive(Serialize)]
pub struct Server {
    pub url: String,
    pub model: String,
    pub phases: Vec<Summary>,
    /// The tokens that were sent to overflow the engine's cache.
    pub overflow_tokens: u64,
    /// How many requests failed for each cause, those that were not timed included.
    pub failures: BTreeMap<String, usize>,
    pub requests: Vec<Request>,
}

#[derive(Serialize)]
pub struct Summary {
    pub phase: Phase,
    pub answered: usize,
    pub failed: usize,
    pub first_token_ms: Option<Median>,
    /// These two are medians. Each is `None` unless every reply gave its count.
    pub prompt_tokens: Option<f64>,
    pub cached_tokens: Option<f64>,
}

#[derive(Serialize)]
pub struct Request {
    pub phase: Phase,
    pub first_token_ms: Option<f64>,
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    error: Option<String>,
}

#[derive(Serialize)]
pub struct Speedup {
    pub phase: Phase,
    pub pairs: usize,
    pub ratio: Option<Median>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Median {
    pub median: f64,
    /// The 95% confidence interval, if there are enough samples for one.
    pub interval: Option<[f64; 2]>,
}

impl Median {
    fn of(samples: &[f64]) -> Option<Self> {
        let Estimate { median, low, high } =
            (!samples.is_empty()).then(|| Estimate::of(samples))?;
        Some(Self {
            median,
            interval: (samples.len() as i64 >= SAMPLES_MIN).then_some([low, high]),
        })
    }
}

impl Server {
    pub fn of(arm: Arm, steps: &[Step]) -> Self {
        let mut failures = BTreeMap::new();
        let timed = arm.outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        for cause in timed.chain(&arm.filler_failures) {
            *failures.entry(cause.clone()).or_default() += 1;
        }
        let requests: Vec<_> = steps.iter().zip(arm.outcomes).map(Request::of).collect();
        Self {
            url: arm.endpoint.url().into(),
            model: arm.endpoint.model.name,
            phases: Phase::ALL.iter().filter_map(|&phase| Summary::of(phase, &requests)).collect(),
            overflow_tokens: arm.filler_tokens,
            failures,
            requests,
        }
    }

    pub fn summary(&self, phase: Phase) -> Option<&Summary> {
        self.phases.iter().find(|summary| summary.phase == phase)
    }
}

impl Request {
    fn of((step, outcome): (&Step, Result<Answer, String>)) -> Self {
        let answer = outcome.as_ref().ok();
        Self {
            phase: step.phase,
            first_token_ms: answer.map(|answer| answer.first_token.as_secs_f64() * 1e3),
            prompt_tokens: answer.and_then(|answer| answer.prompt_tokens),
            cached_tokens: answer.and_then(|answer| answer.cached_tokens),
            error: outcome.err(),
        }
    }
}

impl Summary {
    fn of(phase: Phase, requests: &[Request]) -> Option<Self> {
        let (answered, failed): (Vec<_>, Vec<_>) =
            requests.iter().filter(|own| own.phase == phase).partition(|own| own.error.is_none());
        let times: Vec<_> = answered.iter().filter_map(|own| own.first_token_ms).collect();
        let median_count = |count: fn(&Request) -> Option<u64>| {
            let counts = answered.iter().map(|own| Some(count(own)? as f64));
            Some(Median::of(&counts.collect::<Option<Vec<_>>>()?)?.median)
        };
        (answered.len() + failed.len() > 0).then(|| Self {
            phase,
            answered: answered.len(),
            failed: failed.len(),
            first_token_ms: Median::of(&times),
            prompt_tokens: median_count(|own| own.prompt_tokens),
            cached_tokens: median_count(|own| own.cached_tokens),
        })
    }
}

/// Only requests that both servers answered are compared.
pub fn speedups(servers: &[Server]) -> Vec<Speedup> {
    let [first, second] = servers else { return Vec::new() };
    let speedup = |&Summary { phase, .. }: &Summary| {
        let pairs = first.requests.iter().zip(&second.requests).filter(|(a, _)| a.phase == phase);
        let ratios: Vec<_> =
            pairs.filter_map(|(a, b)| Some(a.first_token_ms? / b.first_token_ms?)).collect();
        Speedup { phase, pairs: ratios.len(), ratio: Median::of(&ratios) }
    };
    first.phases.iter().map(speedup).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(times: &[Option<f64>]) -> Server {
        let request = |&first_token_ms: &Option<f64>| Request {
            phase: Phase::Warm,
            first_token_ms,
            prompt_tokens: None,
            cached_tokens: None,
            error: first_token_ms.is_none().then(String::new),
        };
        let requests: Vec<_> = times.iter().map(request).collect();
        let (url, model, overflow_tokens, failures) = Default::default();
        let phases = Vec::from_iter(Summary::of(Phase::Warm, &requests));
        Server { url, model, phases, overflow_tokens, failures, requests }
    }

    #[test]
    fn a_speedup_is_the_first_time_over_the_second_for_requests_that_both_answered() {
        let before = server(&[Some(900.0), Some(20.0), Some(30.0), Some(80.0)]);
        let after = server(&[None, Some(10.0), Some(10.0), Some(20.0)]);
        let found = speedups(&[before, after]);
        let ratio = found[0].ratio.unwrap();
        assert_eq!((found[0].pairs, ratio.median, ratio.interval), (3, 3.0, None));
    }
}
