//! The results as text.

use super::report::{Median, Report, Server, Speedup, Summary};
use super::script::Phase;
use crate::output::{printable, table};

pub fn title(report: &Report) -> String {
    let Report { workload, prompt_tokens, .. } = report;
    format!("Time to first token: {workload}, prompts of up to about {prompt_tokens} tokens")
}

pub fn describe(report: &Report) -> String {
    let mut sections = vec![title(report)];
    sections.extend(report.servers.iter().map(describe_server));
    if let [first, second] = &report.servers[..] {
        let header = ["PHASE", "PAIRS", "SPEEDUP", "95% INTERVAL", "THE SECOND IS"];
        let rows = table(&header, report.speedups.iter().map(speedup_row));
        sections.push(format!("{} compared with {}:\n{rows}", second.url, first.url));
    }
    sections.push(notes(report).join("\n"));
    sections.join("\n\n")
}

fn describe_server(server: &Server) -> String {
    let header =
        ["PHASE", "ANSWERED", "FAILED", "MEDIAN", "95% INTERVAL", "PROMPT TOKENS", "CACHED TOKENS"];
    let rows = table(&header, server.phases.iter().map(phase_row));
    let mut lines = vec![format!("{} ({}):\n{rows}", server.url, printable(&server.model))];
    lines.extend(server.failures.iter().map(|(cause, count)| format!("{count} failed: {cause}")));
    lines.join("\n")
}

fn phase_row(summary: &Summary) -> Vec<String> {
    let count = |count: Option<f64>| count.map_or("unknown".into(), |count| format!("{count:.0}"));
    let [median, interval] = cells(summary.first_token_ms, 1, " ms");
    vec![
        summary.phase.name().into(),
        summary.answered.to_string(),
        summary.failed.to_string(),
        median,
        interval,
        count(summary.prompt_tokens),
        count(summary.cached_tokens),
    ]
}

fn speedup_row(speedup: &Speedup) -> Vec<String> {
    let verdict = match speedup.ratio.and_then(|ratio| ratio.interval) {
        Some([low, _]) if low > 1.0 => "faster",
        Some([_, high]) if high < 1.0 => "slower",
        Some(_) => "not clearly different",
        None => "unknown",
    };
    let [median, interval] = cells(speedup.ratio, 2, "x");
    vec![speedup.phase.name().into(), speedup.pairs.to_string(), median, interval, verdict.into()]
}

fn cells(value: Option<Median>, digits: usize, unit: &str) -> [String; 2] {
    let median = value.map(|value| format!("{:.digits$}{unit}", value.median));
    let interval = value.and_then(|value| value.interval);
    let interval = interval.map(|[low, high]| format!("{low:.digits$} to {high:.digits$}{unit}"));
    [median, interval].map(|cell| cell.unwrap_or("unknown".into()))
}

fn notes(report: &Report) -> Vec<String> {
    let (cache, servers) = (&report.engine_cache, &report.servers);
    let sent = servers.iter().map(|server| server.overflow_tokens).min().unwrap_or(0);
    let mut notes = vec![match cache.tokens {
        Some(tokens) => format!(
            "Overflowed: after {sent} tokens of other prompts, for an engine cache of {tokens} \
             tokens (from {}).",
            cache.source
        ),
        None => format!("The cache was not overflowed: {}.", cache.source),
    }];
    if report.cut_prompts > 0 {
        let (count, tokens) = (report.cut_prompts, report.prompt_tokens);
        notes.push(format!("{count} of the trace's prompts were cut to {tokens} tokens."));
    }
    let lacks_counts = |server: &Server| {
        server
            .summary(Phase::Warm)
            .is_some_and(|own| own.answered > 0 && own.cached_tokens.is_none())
    };
    if servers.iter().any(lacks_counts) {
        notes.push("vLLM reports cached tokens only with --enable-prompt-tokens-details, and SGLang with --enable-cache-report.".into());
    }
    notes
}
