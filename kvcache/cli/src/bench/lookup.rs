//! `kvcache bench lookup`: does a lookup over gRPC slow down as the index grows?

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use clap::{Args, value_parser};
use kvcache_client::Direction;
use kvcache_core::Key;
use kvcache_proto::KEYS_PER_CALL_MAX;
use kvcache_transfer::{Layout, Memory};
use serde::Serialize;

use super::daemon::{BenchDaemon, DaemonMemory, Rank, random_keys};
use super::host::Host;
use super::progress;
use super::stats::{Estimate, SAMPLES_MAX, SAMPLES_MIN};
use crate::{Launcher, output};

/// This is vLLM's usual block size on a GPU, and gives a prompt the most keys.
const BLOCK_TOKENS: u32 = 16;
/// This is the smallest slot, so that millions of blocks fit. A lookup never touches a block's bytes.
const BLOCK_BYTES: usize = 64;
const WARM_UP_ROUNDS: usize = 20;
const TARGET: f64 = 2.0;

#[derive(Debug, Args)]
pub struct Options {
    /// Tokens in the prompt, at 16 a block
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(32..=16 * KEYS_PER_CALL_MAX as i64))]
    tokens: u32,
    /// Blocks in the large index
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u32).range(1024..))]
    blocks: u32,
    /// Blocks in the small index
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1024..))]
    baseline_blocks: u32,
    /// Pairs of lookups in each row
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(SAMPLES_MIN..=SAMPLES_MAX))]
    samples: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    basis: &'static str,
    host: Host,
    tokens: u32,
    blocks: u32,
    baseline_blocks: u32,
    samples: u32,
    rows: Vec<Row>,
    daemon_memory: [DaemonMemory; 2],
}

#[derive(Serialize)]
struct Row {
    hit_tokens: usize,
    microseconds: f64,
    baseline_microseconds: f64,
    ratio: Estimate,
    target: f64,
    verdict: &'static str,
}

/// A daemon whose pool is full of prompts.
struct Arm {
    rank: Rank,
    daemon: BenchDaemon,
    prompt_blocks: usize,
    /// The seeds of the prompts that the pool holds whole.
    cached: std::ops::Range<u64>,
}

impl Arm {
    fn fill(launcher: &Launcher, blocks: u32, prompt_blocks: usize) -> anyhow::Result<Self> {
        let prompts = blocks as usize / prompt_blocks;
        ensure!(prompts > 0, "an index of {blocks} blocks cannot hold a prompt of {prompt_blocks}");
        let daemon = BenchDaemon::start(
            launcher,
            (u64::from(blocks) * BLOCK_BYTES as u64).next_multiple_of(4096),
        )?;
        let memory = Arc::new(Memory::anonymous(prompt_blocks * BLOCK_BYTES)?);
        let layout = Layout::layered(&memory, 1, BLOCK_BYTES)?;
        let rank = daemon.attach(layout, BLOCK_TOKENS, NonZeroUsize::MIN)?;
        // Storing a quarter more than fits makes the index look like one that has been in use.
        let stored = prompts + prompts.div_ceil(4);
        let cached = (stored - prompts) as u64..stored as u64;
        let arm = Self { rank, daemon, prompt_blocks, cached };
        let pages: Vec<u32> = (0..prompt_blocks as u32).collect();
        for seed in progress(format!("storing {blocks} blocks"), stored)?.wrap_iter(0..stored) {
            arm.rank.complete([arm.rank.job(Direction::Store, &arm.keys(seed as u64), &pages)])?;
        }
        Ok(arm)
    }

    fn keys(&self, seed: u64) -> Vec<Key> {
        random_keys(seed, self.prompt_blocks)
    }

    /// Times a lookup that matches `hit` blocks of a random stored prompt, in microseconds.
    fn time_lookup(&self, hit: usize) -> anyhow::Result<f64> {
        let mut keys = self.keys(rand::random_range(self.cached.clone()));
        keys[hit..].iter_mut().for_each(|key| key.reverse());
        let started = Instant::now();
        let found = self.rank.look_up(&keys)?;
        let elapsed = started.elapsed();
        ensure!(found == hit, "a lookup found {found} blocks, not {hit}");
        Ok(elapsed.as_secs_f64() * 1e6)
    }
}

pub fn run(launcher: &Launcher, options: &Options) -> anyhow::Result<()> {
    let &Options { tokens, blocks, baseline_blocks, samples, json } = options;
    let prompt_blocks = (tokens / BLOCK_TOKENS) as usize;
    let small = Arm::fill(launcher, baseline_blocks, prompt_blocks)?;
    let arms = [Arm::fill(launcher, blocks, prompt_blocks)?, small];
    let rows = [prompt_blocks, prompt_blocks / 3].map(|hit| compare(&arms, hit, samples as usize));
    let report = Report {
        basis: "measured",
        host: Host::describe(),
        tokens,
        blocks,
        baseline_blocks,
        samples,
        rows: rows.into_iter().collect::<Result<_, _>>()?,
        daemon_memory: [arms[0].daemon.memory()?, arms[1].daemon.memory()?],
    };
    output::print(&report, json, describe)
}

fn compare(arms: &[Arm; 2], hit: usize, samples: usize) -> anyhow::Result<Row> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP_ROUNDS + samples {
        for arm in [round % 2, 1 - round % 2] {
            times[arm].push(arms[arm].time_lookup(hit)?);
        }
    }
    let [large, small] = times.each_ref().map(|times| &times[WARM_UP_ROUNDS..]);
    let ratio = Estimate::paired_ratio(large, small);
    Ok(Row {
        hit_tokens: hit * BLOCK_TOKENS as usize,
        microseconds: Estimate::of(large).median,
        baseline_microseconds: Estimate::of(small).median,
        ratio,
        target: TARGET,
        verdict: ratio.at_most(TARGET),
    })
}

fn describe(report: &Report) -> String {
    let Report { host, tokens, samples, daemon_memory: [large_memory, small_memory], .. } = report;
    let [large, small] = [report.blocks, report.baseline_blocks].map(|n| format!("{n} BLOCKS"));
    let rows = report.rows.iter().map(|row| {
        vec![
            row.hit_tokens.to_string(),
            format!("{:.0} µs", row.microseconds),
            format!("{:.0} µs", row.baseline_microseconds),
            row.ratio.to_string(),
            format!("<= {}: {}", row.target, row.verdict),
        ]
    });
    let table = output::table(&["TOKENS HIT", &large, &small, "RATIO (95%)", "TARGET"], rows);
    format!(
        "Measured on {host}.\nA {tokens}-token lookup over gRPC: medians of {samples} pairs.\n\n\
         {table}\n\n{large_memory}\n{small_memory}"
    )
}
