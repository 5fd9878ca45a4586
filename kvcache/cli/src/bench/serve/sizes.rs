//! Chooses the length of the prompts, and how much traffic overflows the engine's cache.

use anyhow::ensure;
use serde::Serialize;

use super::options::Options;
use crate::endpoint::Endpoint;

const PROMPT_TOKENS: u64 = 8192;
const TRACE_PROMPT_TOKENS: u64 = 32_768;
const PROMPT_TOKENS_MIN: u64 = 256;
/// This is assumed of a server that does not give its model's context.
const SMALL_CONTEXT: u64 = 4096;
/// The chat template and the reply need this much beside a prompt's own text.
const TEMPLATE_TOKENS: u64 = 256;

pub fn prompt_tokens(options: &Options, endpoints: &[Endpoint]) -> anyhow::Result<u64> {
    let contexts = || endpoints.iter().map(|endpoint| endpoint.model.context);
    let usual = if options.trace.is_some() { TRACE_PROMPT_TOKENS } else { PROMPT_TOKENS };
    let fitting = contexts().map(|context| context.unwrap_or(SMALL_CONTEXT) / 4 * 3);
    let tokens = options.tokens.unwrap_or(fitting.fold(usual, u64::min).max(PROMPT_TOKENS_MIN));
    ensure!(tokens >= PROMPT_TOKENS_MIN, "--tokens must be at least {PROMPT_TOKENS_MIN}");
    if let Some(context) = contexts().flatten().min() {
        // The length of random words varies a little.
        let most = (context - context / 32).saturating_sub(TEMPLATE_TOKENS);
        ensure!(
            tokens <= most,
            "prompts of {tokens} tokens do not fit the model's context of {context}, which leaves \
             room for {most}"
        );
    }
    Ok(tokens)
}

/// The size of the engine's own cache. Two servers get the same traffic, so the larger counts.
#[derive(Serialize)]
pub struct EngineCache {
    /// If this is `None`, the cache is not overflowed.
    pub tokens: Option<u64>,
    /// Where the size came from, or why there is none.
    pub source: String,
}

impl EngineCache {
    pub fn find(options: &Options, endpoints: &[Endpoint]) -> Self {
        let (tokens, source) = match options.cache_tokens {
            Some(0) => (None, "--cache-tokens is 0".into()),
            Some(tokens) => (Some(tokens), "--cache-tokens".into()),
            None => match largest(endpoints) {
                Ok((tokens, source)) => (Some(tokens), source),
                Err(cause) => (None, cause),
            },
        };
        Self { tokens, source }
    }

    /// A tenth more than the cache allows for the parts of prompts that fill no block.
    pub fn overflow_tokens(&self) -> Option<u64> {
        self.tokens.map(|tokens| tokens.saturating_add(tokens / 10))
    }
}

fn largest(endpoints: &[Endpoint]) -> Result<(u64, String), String> {
    let mut largest = (0, String::new());
    for endpoint in endpoints {
        let url = endpoint.url();
        let (tokens, route) = endpoint.cache_tokens().map_err(|error| {
            format!(
                "the size of the cache of {url} is unknown ({error:#}). Give it with --cache-tokens"
            )
        })?;
        largest = largest.max((tokens, format!("{url}{route}")));
    }
    Ok(largest)
}
