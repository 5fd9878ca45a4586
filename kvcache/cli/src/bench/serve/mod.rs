//! `kvcache bench serve`: how soon does the user's own server start to answer, when a prompt is
//! new, when it has just been seen, and when the engine has since evicted it?

mod arm;
mod options;
mod plot;
mod prompt;
mod report;
mod script;
mod sizes;
mod trace;
mod wording;

use std::fs;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use kvcache_plan::Workload as Trace;

use self::arm::Arm;
pub use self::options::Options;
use self::report::{Report, Server};
use self::script::{Phase, Script, Step};
use self::sizes::EngineCache;
use super::progress;
use crate::endpoint::Endpoint;
use crate::output;

pub fn run(options: &Options) -> anyhow::Result<()> {
    ensure!(options.url.len() <= 2, "give --url once, or twice to compare two servers");
    if let Some(path) = &options.plot {
        let is_svg = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "the plot is an SVG file, so its name must end in .svg");
        let folder = std::path::absolute(path)?.parent().is_some_and(|folder| folder.is_dir());
        ensure!(folder, "cannot write {path:?}: its folder does not exist");
    }
    let report = measure(options)?;
    // The results are printed first, so that they are not lost if the plot cannot be written.
    output::print(&report, options.json, wording::describe)?;
    if let Some(path) = &options.plot {
        fs::write(path, plot::draw(&report)?).with_context(|| format!("cannot write {path:?}"))?;
    }
    let failed: usize = report.servers.iter().flat_map(|server| server.failures.values()).sum();
    ensure!(failed == 0, "{failed} of the requests failed");
    Ok(())
}

fn measure(options: &Options) -> anyhow::Result<Report> {
    let trace = options.trace.as_deref().map(Trace::read_trace).transpose()?;
    let connect = |url: &String| Endpoint::connect(url, &options.endpoint);
    let endpoints: Vec<_> = options.url.iter().map(connect).collect::<Result<_, _>>()?;
    let tokens = sizes::prompt_tokens(options, &endpoints)?;
    let engine_cache = EngineCache::find(options, &endpoints);
    if engine_cache.tokens.is_none() && options.cache_tokens.is_none() {
        tracing::warn!("the cache will not be overflowed: {}", engine_cache.source);
    }
    let (samples, cache_tokens) = (options.samples as usize, engine_cache.tokens);
    let limits =
        trace::Limits { requests: options.requests as usize, tokens, samples, cache_tokens };
    let (Script { steps, overflow_at }, cut_prompts) = match &trace {
        Some(trace) => trace::script(trace, &limits),
        None => (Script::generate(options.workload, samples, tokens), 0),
    };

    let mut arms: Vec<_> = endpoints.into_iter().map(Arm::prepare).collect::<Result<_, _>>()?;
    take_turns(&mut arms, &steps[..overflow_at], "Timing cold and warm")?;
    if let Some(total) = engine_cache.overflow_tokens() {
        for arm in &mut arms {
            arm.overflow(
                total,
                tokens,
                &progress("Overflowing, in tokens".into(), total as usize)?,
            );
        }
        take_turns(&mut arms, &steps[overflow_at..], "Timing overflowed")?;
    }

    let servers: Vec<_> = arms.into_iter().map(|arm| Server::of(arm, &steps)).collect();
    let workload = options.workload.to_possible_value().filter(|_| trace.is_none());
    Ok(Report {
        workload: workload.map_or("trace".into(), |value| value.get_name().into()),
        prompt_tokens: tokens,
        cut_prompts,
        engine_cache,
        speedups: report::speedups(&servers),
        servers,
    })
}

/// Sends one request at a time. Within each phase, the servers take turns to go first.
fn take_turns(arms: &mut [Arm], steps: &[Step], task: &str) -> anyhow::Result<()> {
    let mut turns = [0; Phase::ALL.len()];
    for step in progress(task.into(), steps.len())?.wrap_iter(steps.iter()) {
        let (turn, count) = (&mut turns[step.phase as usize], arms.len());
        (0..count).for_each(|offset| arms[(*turn + offset) % count].send(step));
        *turn += 1;
    }
    Ok(())
}
