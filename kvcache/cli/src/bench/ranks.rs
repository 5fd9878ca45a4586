//! `kvcache bench ranks`: can one daemon serve all the engines of a large host?
//!
//! Each rank is a real client with a session of its own. Its shards have 64 bytes, so that nearly
//! all the time goes into calls.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use clap::{Args, value_parser};
use kvcache_client::{Client, Direction, Identity, Job, Part};
use kvcache_core::{Key, Namespace};
use kvcache_transfer::{Layout, Memory};
use serde::Serialize;

use super::daemon::{BenchDaemon, Rank, TIMEOUT, look_up, random_keys};
use super::host::Host;
use super::progress;
use super::stats::{Estimate, SAMPLES_MAX, SAMPLES_MIN};
use crate::{Launcher, output};

const SHARD_BYTES: usize = 64;
/// A sequence ends after this many blocks, and the pool has room for two of each engine's.
const SEQUENCE_BLOCKS: u64 = 128;
/// The timed lookups are of new prompts of 8,192 tokens, in blocks of 16.
const LOOKUP_BLOCKS: usize = 512;
const LOOKUPS_PER_SECOND: f64 = 100.0;
/// This is far above an engine's own limit, so that a slow call is timed instead of given up.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const CORES_TARGET: f64 = 0.5;
const LOOKUP_TARGET_MS: f64 = 2.0;

#[derive(Debug, Args)]
pub struct Options {
    /// Engines that share the daemon
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..=32))]
    engines: u32,
    /// Ranks in each engine
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..=16))]
    ranks: u32,
    /// Steps of each engine in a second. Every rank stores a block in each step
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=1000))]
    steps_per_second: u32,
    /// Steps in each round
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    steps: u32,
    /// The ranks' nice value. On a host with few cores, 19 stands in for ranks that have their own
    #[arg(long, default_value_t = 0, value_parser = value_parser!(i32).range(0..=19))]
    nice: i32,
    /// Rounds
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(SAMPLES_MIN..=SAMPLES_MAX))]
    samples: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    basis: &'static str,
    host: Host,
    engines: u32,
    ranks: u32,
    nice: i32,
    samples: u32,
    stores_per_second: Estimate,
    daemon_cores: Estimate,
    median_lookup_ms: Estimate,
    p99_lookup_ms: Estimate,
}

struct Engine {
    namespace: Namespace,
    ranks: Vec<Rank>,
    steps: u64,
    last_key: Key,
}

impl Engine {
    fn attach(daemon: &BenchDaemon, ranks: u32) -> anyhow::Result<Self> {
        let namespace = Namespace {
            digest: rand::random(),
            model: "bench".into(),
            block_tokens: 16,
            shard_bytes: vec![SHARD_BYTES as u32; ranks as usize],
            shard_nodes: Vec::new(),
        };
        let attach = |shard| {
            let memory = Arc::new(Memory::anonymous(SHARD_BYTES)?);
            let layout = || Layout::layered(&memory, 1, SHARD_BYTES);
            let rank = daemon.attach(layout()?, namespace.block_tokens, NonZeroUsize::MIN)?;
            rank.worker.set_timeout(CALL_TIMEOUT);
            Ok(Rank { namespace: namespace.clone(), part: Part::chained(shard, layout()?), ..rank })
        };
        let ranks = (0..ranks).map(attach).collect::<anyhow::Result<_>>()?;
        Ok(Self { last_key: namespace.digest, namespace, ranks, steps: 0 })
    }

    /// Takes the steps on time, and returns when every store has been committed.
    fn run(&mut self, first_step: Instant, interval: Duration, steps: u32) -> anyhow::Result<()> {
        let mut committed = vec![0; self.ranks.len()];
        for step in 0..steps {
            thread::sleep((first_step + interval * step).saturating_duration_since(Instant::now()));
            let is_first = self.steps.is_multiple_of(SEQUENCE_BLOCKS);
            let parent = if is_first { self.namespace.digest } else { self.last_key };
            (self.steps, self.last_key) = (self.steps + 1, rand::random());
            for (rank, committed) in self.ranks.iter().zip(&mut committed) {
                let job = rank.job(Direction::Store, &[self.last_key], &[0]);
                rank.worker.submit([Job { parent, ..job }]);
                *committed += count_committed(rank, Duration::ZERO)?;
            }
        }
        for (rank, mut committed) in self.ranks.iter().zip(committed) {
            while committed < steps as usize {
                let more = count_committed(rank, TIMEOUT)?;
                ensure!(more > 0, "a store stalled");
                committed += more;
            }
        }
        Ok(())
    }
}

/// The threads that `work` starts inherit its nice value.
fn spawn<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    nice: i32,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'a,
) -> ScopedJoinHandle<'a, anyhow::Result<T>> {
    scope.spawn(move || {
        // On Linux this applies to the calling thread alone.
        rustix::process::nice(nice)?;
        work()
    })
}

fn join<T>(thread: ScopedJoinHandle<anyhow::Result<T>>) -> anyhow::Result<T> {
    thread.join().map_err(|_| anyhow!("an engine's thread failed"))?
}

fn count_committed(rank: &Rank, timeout: Duration) -> anyhow::Result<usize> {
    let outcomes = rank.worker.take_outcomes(timeout);
    for outcome in &outcomes {
        ensure!(outcome.blocks.clone()? == 1, "a block was not stored");
    }
    Ok(outcomes.len())
}

/// Makes lookups at random moments, and returns their times in milliseconds, shortest first.
fn time_lookups(client: &Client, model: &Namespace, end: Instant) -> anyhow::Result<Vec<f64>> {
    let mut times = Vec::new();
    while times.is_empty() || Instant::now() < end {
        let pause = rand::random_range(0.0..2.0 / LOOKUPS_PER_SECOND);
        thread::sleep(Duration::from_secs_f64(pause));
        let (keys, started) = (random_keys(rand::random(), LOOKUP_BLOCKS), Instant::now());
        look_up(client, model, &keys)?;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// Returns the stores a second, the daemon's cores, and the median and the 99th percentile lookup.
fn run_round(
    daemon: &BenchDaemon,
    engines: &mut [Engine],
    client: &Client,
    options: &Options,
) -> anyhow::Result<[f64; 4]> {
    let (interval, steps) = (Duration::from_secs(1) / options.steps_per_second, options.steps);
    let (model, cpu_before, started) =
        (engines[0].namespace.clone(), daemon.cpu_time()?, Instant::now());
    let lookups = thread::scope(|scope| {
        // Engines do not step together, but the ranks of each do.
        let running = Vec::from_iter(engines.iter_mut().map(|engine| {
            let first_step = started + interval.mul_f64(rand::random());
            spawn(scope, options.nice, move || engine.run(first_step, interval, steps))
        }));
        let lookups = time_lookups(client, &model, started + interval * steps);
        running.into_iter().try_for_each(join).and(lookups)
    })?;
    let (seconds, cpu) = (started.elapsed().as_secs_f64(), daemon.cpu_time()? - cpu_before);
    let stores = f64::from(options.engines * options.ranks) * f64::from(steps);
    let percentile = |percent: usize| lookups[(lookups.len() * percent).div_ceil(100) - 1];
    Ok([stores / seconds, cpu.as_secs_f64() / seconds, percentile(50), percentile(99)])
}

pub fn run(launcher: &Launcher, options: &Options) -> anyhow::Result<()> {
    let &Options { engines, ranks, nice, samples, json, .. } = options;
    let pool_bytes = 2 * SEQUENCE_BLOCKS * u64::from(engines * ranks) * SHARD_BYTES as u64;
    let daemon = BenchDaemon::start(launcher, pool_bytes.max(1 << 20))?;
    let attach = || (0..engines).map(|_| Engine::attach(&daemon, ranks)).collect();
    let mut attached: Vec<_> = thread::scope(|scope| join(spawn(scope, nice, attach)))?;
    let client =
        Client::new(&daemon.socket, Identity { name: "bench".into(), ..Default::default() })?;
    client.attached(TIMEOUT)?;

    // The first round fills the pool, and is not counted.
    let rounds = progress("rounds".into(), samples as usize + 1)?.wrap_iter(0..=samples);
    let rounds = rounds.map(|_| run_round(&daemon, &mut attached, &client, options));
    let rounds = rounds.collect::<anyhow::Result<Vec<_>>>()?;
    let [stores_per_second, daemon_cores, median_lookup_ms, p99_lookup_ms] =
        std::array::from_fn(|at| Estimate::of(&Vec::from_iter(rounds[1..].iter().map(|r| r[at]))));
    let report = Report {
        basis: "measured",
        host: Host::describe(),
        engines,
        ranks,
        nice,
        samples,
        stores_per_second,
        daemon_cores,
        median_lookup_ms,
        p99_lookup_ms,
    };
    output::print(&report, json, describe)
}

fn describe(report: &Report) -> String {
    let Report { host, engines, ranks, nice, samples, .. } = report;
    let rows = [
        ("Stores a second", report.stores_per_second, None),
        ("Cores that the daemon uses", report.daemon_cores, Some(CORES_TARGET)),
        ("Median lookup, ms", report.median_lookup_ms, None),
        ("99th percentile lookup, ms", report.p99_lookup_ms, Some(LOOKUP_TARGET_MS)),
    ];
    let rows = rows.into_iter().map(|(name, estimate, target)| {
        let target = target.map(|target| format!("<= {target}: {}", estimate.at_most(target)));
        vec![name.into(), estimate.to_string(), target.unwrap_or_default()]
    });
    let table = output::table(&["FIGURE", "MEDIAN (95%)", "TARGET"], rows);
    format!(
        "Measured on {host}.\n{engines} engines of {ranks} ranks, at nice {nice}, which share those cores \
         with the daemon: {samples} rounds.\n\n{table}"
    )
}
