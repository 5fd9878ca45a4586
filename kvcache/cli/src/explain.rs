//! `kvcache explain`: why recent prompts, or one request, missed.

use anyhow::bail;
use clap::Args;
use kvcache_proto::v1::{self, Cause, ExplainResponse, Mismatch, Outcome};

use crate::flags::ClientFlags;
use crate::output::{self, printable, table};
use crate::{admin, headline};

const SETTINGS_SHOWN_MAX: usize = 8;

#[derive(Debug, Args)]
pub struct Options {
    /// Only this model, by its name or the start of its namespace
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Only the request with this id, as vLLM's reply gives it
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    request: Option<String>,
    #[command(flatten)]
    flags: ClientFlags,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let [model, request_id] =
        [&options.model, &options.request].map(|own| own.clone().unwrap_or_default());
    let request = v1::ExplainRequest { model, request_id };
    let answer =
        admin::call_at(&options.flags.socket.path(), async |mut rpc| rpc.explain(request).await)?;
    if let Some(id) = options.request.as_ref().filter(|_| answer.requests.is_empty()) {
        bail!("the daemon remembers no request {id:?} among the last 10,000");
    }
    output::print(&answer, options.flags.json, describe)
}

fn describe(answer: &ExplainResponse) -> String {
    let tokens = answer.tokens.clone().unwrap_or_default();
    let mut parts = match &answer.requests[..] {
        [] => vec![headline::recent(&tokens)],
        requests => requests.iter().map(describe_request).collect(),
    };
    let cause = |Cause { reason, tokens: missed, requests, advice, .. }: &Cause| {
        let share = output::percent(*missed as f64 / tokens.prompt_tokens.max(1) as f64);
        let requests = headline::requests(*requests);
        format!("{share} of prompt tokens missed as {reason}, in {requests}.\n  {advice}")
    };
    parts.extend(answer.causes.iter().map(cause));
    parts.extend(answer.mismatches.iter().map(describe_mismatch));
    parts.join("\n\n")
}

fn describe_request(outcome: &Outcome) -> String {
    let sources = [
        ("the engine's own cache", outcome.local_tokens),
        ("kvcache's DRAM", outcome.dram_tokens),
        ("kvcache's disk", outcome.disk_tokens),
        ("kvcache's remote tier", outcome.remote_tokens),
    ];
    let cached = sources.into_iter().filter(|&(_, tokens)| tokens > 0);
    let cached = cached.map(|(source, tokens)| vec![tokens.to_string(), source.into()]);
    let missed = outcome.misses.iter().map(|miss| {
        vec![miss.tokens.to_string(), format!("computed from token {}: {}", miss.at, miss.reason)]
    });
    format!(
        "Request {}\n{}",
        printable(&outcome.id),
        table(&["TOKENS", "SOURCE"], cached.chain(missed))
    )
}

fn describe_mismatch(Mismatch { model, namespaces, settings }: &Mismatch) -> String {
    let digits: Vec<String> = namespaces.iter().map(|own| own.chars().take(12).collect()).collect();
    let header = Vec::from_iter(["SETTING"].into_iter().chain(digits.iter().map(String::as_str)));
    let rows = settings.iter().take(SETTINGS_SHOWN_MAX).map(|setting| {
        [&setting.name].into_iter().chain(&setting.values).map(|text| printable(text)).collect()
    });
    let mut text = format!(
        "Two engines of {} share no blocks, because these settings differ:\n{}",
        printable(model),
        table(&header, rows)
    );
    if settings.len() > SETTINGS_SHOWN_MAX {
        text +=
            &format!("\n{} more differ, which --json lists.", settings.len() - SETTINGS_SHOWN_MAX);
    }
    text
}
