//! The figures with which `status`, `top` and `explain` lead: what kvcache has supplied lately.

use kvcache_proto::v1::TokenCounts;

use crate::output::percent;

pub fn recent(counts: &TokenCounts) -> String {
    let &TokenCounts { prompt_tokens, loaded_tokens, local_tokens, computed_tokens, .. } = counts;
    if prompt_tokens == 0 {
        return "Supplied by kvcache: unknown. No engine has reported a request in the last 15 minutes.".into();
    }
    let [loaded, local, computed] = [loaded_tokens, local_tokens, computed_tokens]
        .map(|tokens| percent(tokens as f64 / prompt_tokens as f64));
    format!(
        "Supplied by kvcache: {loaded}. By the engine's own cache: {local}. Computed: {computed}.\n\
         That is of {prompt_tokens} prompt tokens, in {} of the last 15 minutes.",
        requests(counts.requests)
    )
}

pub fn requests(count: u64) -> String {
    format!("{count} request{}", if count == 1 { "" } else { "s" })
}
