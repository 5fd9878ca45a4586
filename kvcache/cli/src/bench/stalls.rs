//! `kvcache bench stalls`: does any work on a large pool hold up another model's lookups?

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use clap::{Args, value_parser};
use kvcache_client::Direction;
use kvcache_core::{ByteSize, Key};
use kvcache_daemon::{Settings, disk};
use kvcache_proto::v1;
use kvcache_transfer::{Layout, Memory};
use serde::Serialize;

use super::daemon::{BenchDaemon, Rank, random_keys};
use super::host::Host;
use super::progress;
use super::stats::{Estimate, SAMPLES_MAX, SAMPLES_MIN, verdict};
use crate::{Launcher, admin, output};

/// This is the smallest slot, so that millions of blocks fit.
const BLOCK_BYTES: usize = 64;
const MODEL: &str = "large";
/// The timed lookups are of 4,096 tokens, in blocks of 16.
const PROBE_BLOCKS: usize = 256;
const PROBE_INTERVAL: Duration = Duration::from_millis(1);
/// Prompts are stored this many blocks at a time, as in an engine's step.
const BATCH_BLOCKS: usize = 4096;
const TARGET_MS: f64 = 20.0;
const TAKEOVER_TARGET_MS: f64 = 500.0;

#[derive(Debug, Args)]
pub struct Options {
    /// Blocks in the pool
    #[arg(long, default_value_t = 4_000_000, value_parser = value_parser!(u32).range(16_384..=100_000_000))]
    blocks: u32,
    /// Blocks in each stored prompt
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=BATCH_BLOCKS as i64))]
    prompt_blocks: u32,
    /// Add a disk tier in a temporary folder inside DIR. It takes 4 KiB for each block
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// Rounds, each with a new daemon
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u32).range(SAMPLES_MIN..=SAMPLES_MAX))]
    samples: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    basis: &'static str,
    host: Host,
    blocks: u32,
    prompt_blocks: u32,
    samples: u32,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    during: &'static str,
    /// The longest lookup of each round.
    longest_ms: Estimate,
    worst_ms: f64,
    target_ms: f64,
    verdict: &'static str,
}

type Work = fn(&mut Round) -> anyhow::Result<()>;

/// In each round these run in order. The pool is full at the start of each but the first.
const WORKS: [(&str, Work); 9] = [
    ("filling the pool", Round::fill),
    ("evicting", Round::evict),
    ("evicting for large blocks", Round::store_large_blocks),
    ("pins", Round::pin),
    ("takeover", |round| round.daemon.take_over(&round.launcher)),
    ("quota", Round::halve_quota),
    ("resize", Round::shrink_and_grow),
    ("clear", Round::clear),
    ("nothing", |_| {
        thread::sleep(Duration::from_secs(1));
        Ok(())
    }),
];

/// A daemon, and the model that takes nearly all of its pool.
struct Round {
    launcher: Launcher,
    rank: Rank,
    daemon: BenchDaemon,
    blocks: usize,
    prompt_blocks: usize,
    stored_prompts: u64,
}

fn attach(daemon: &BenchDaemon, blocks: usize, block_bytes: usize) -> anyhow::Result<Rank> {
    let memory = Arc::new(Memory::anonymous(blocks * block_bytes)?);
    daemon.attach(Layout::layered(&memory, 1, block_bytes)?, 16, NonZeroUsize::MIN)
}

fn store(rank: &Rank, prompts: &[Vec<Key>]) -> anyhow::Result<()> {
    let pages = Vec::from_iter(0..prompts.first().map_or(0, Vec::len) as u32);
    rank.complete(prompts.iter().map(|keys| rank.job(Direction::Store, keys, &pages)))
}

fn pin(daemon: &BenchDaemon, rank: &Rank, keys: &[Key], seconds: f64) -> anyhow::Result<()> {
    let namespace = rank.namespace.digest.to_vec().into();
    let prefixes = vec![v1::Prefix { namespace, keys: keys.concat().into() }];
    let request = v1::PinRequest { prefixes, seconds };
    admin::call_at(&daemon.socket, async |mut rpc| rpc.pin(request).await).map(drop)
}

impl Round {
    fn pool_bytes(&self) -> u64 {
        pool_bytes(self.blocks)
    }

    fn store(&mut self, blocks: usize) -> anyhow::Result<()> {
        let (prompts, batch) =
            (blocks.div_ceil(self.prompt_blocks), BATCH_BLOCKS / self.prompt_blocks);
        for _ in 0..prompts.div_ceil(batch) {
            let seeds = self.stored_prompts..self.stored_prompts + batch as u64;
            self.stored_prompts = seeds.end;
            let prompts = seeds.map(|seed| random_keys(seed, self.prompt_blocks));
            store(&self.rank, &Vec::from_iter(prompts))?;
        }
        Ok(())
    }

    fn fill(&mut self) -> anyhow::Result<()> {
        let used = self.daemon.tier("dram")?.used_bytes;
        self.store((self.pool_bytes() - used) as usize / BLOCK_BYTES)?;
        // Blocks that wait for the disk cannot be evicted.
        while self.daemon.tier("disk").is_ok_and(|disk| disk.queued_blocks > 0) {
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn evict(&mut self) -> anyhow::Result<()> {
        self.store(self.blocks / 4)
    }

    /// One store of a third model displaces a quarter of all blocks.
    fn store_large_blocks(&mut self) -> anyhow::Result<()> {
        let rank = attach(&self.daemon, 16, self.blocks / 64 * BLOCK_BYTES)?;
        store(&rank, &[random_keys(u64::MAX - 1, 16)])?;
        self.clear_model(&hex::encode(rank.namespace.digest))
    }

    fn pin(&mut self) -> anyhow::Result<()> {
        let count = (self.blocks / 4 / self.prompt_blocks).min(64) as u64;
        for seconds in [3600.0, 0.0] {
            for seed in self.stored_prompts - count..self.stored_prompts {
                pin(&self.daemon, &self.rank, &random_keys(seed, self.prompt_blocks), seconds)?;
            }
        }
        Ok(())
    }

    fn halve_quota(&mut self) -> anyhow::Result<()> {
        for bytes in [Some(self.pool_bytes() / 2), None] {
            let request = v1::SetQuotaRequest { model: MODEL.into(), bytes };
            admin::call_at(&self.daemon.socket, async |mut rpc| rpc.set_quota(request).await)?;
        }
        let used = self.daemon.tier("dram")?.used_bytes;
        ensure!(used < self.pool_bytes() * 3 / 4, "the quota left {used} bytes");
        Ok(())
    }

    fn shrink_and_grow(&mut self) -> anyhow::Result<()> {
        for dram_bytes in [pool_bytes(self.blocks / 2), self.pool_bytes()] {
            let request = v1::ResizeRequest { dram_bytes };
            admin::call_at(&self.daemon.socket, async |mut rpc| rpc.resize(request).await)?;
        }
        Ok(())
    }

    fn clear(&mut self) -> anyhow::Result<()> {
        self.clear_model(MODEL)?;
        let left = self.daemon.tier("dram")?.blocks;
        ensure!(left < self.blocks as u64 / 2, "the clear left {left} blocks");
        Ok(())
    }

    fn clear_model(&self, model: &str) -> anyhow::Result<()> {
        let request = v1::ClearRequest { model: model.into(), ..Default::default() };
        admin::call_at(&self.daemon.socket, async |mut rpc| rpc.clear(request).await).map(drop)
    }
}

fn pool_bytes(blocks: usize) -> u64 {
    (blocks * BLOCK_BYTES).next_multiple_of(4096) as u64
}

/// Returns the longest lookup during each of the `WORKS`, in milliseconds.
fn run_round(launcher: &Launcher, options: &Options) -> anyhow::Result<Vec<f64>> {
    let (blocks, prompt_blocks) = (options.blocks as usize, options.prompt_blocks as usize);
    let folder = options.disk.as_ref().map(tempfile::tempdir_in).transpose()?;
    let disk = folder.as_ref().map(|folder| disk::Settings {
        folder: folder.path().into(),
        size: ByteSize(blocks as u64 * 4096),
        io: disk::Io::Auto,
        compression: Default::default(),
    });
    let daemon = BenchDaemon::start_as(launcher, |socket| Settings {
        disk,
        ..Settings::new(socket, ByteSize(pool_bytes(blocks)))
    })?;
    let mut rank = attach(&daemon, prompt_blocks, BLOCK_BYTES)?;
    rank.namespace.model = MODEL.into();
    let probe = attach(&daemon, PROBE_BLOCKS, BLOCK_BYTES)?;
    let keys = random_keys(u64::MAX, PROBE_BLOCKS);
    store(&probe, std::slice::from_ref(&keys))?;
    pin(&daemon, &probe, &keys, 86_400.0)?;

    let launcher = launcher.clone();
    let mut round = Round { launcher, rank, daemon, blocks, prompt_blocks, stored_prompts: 0 };
    let mut longest = Vec::new();
    for (number, (_, work)) in WORKS.into_iter().enumerate() {
        if number > 0 {
            round.fill()?;
        }
        longest.push(longest_lookup(&probe, &keys, || work(&mut round))?.as_secs_f64() * 1e3);
    }
    Ok(longest)
}

/// Looks `keys` up again and again while `work` runs. Every lookup must hit.
fn longest_lookup(
    probe: &Rank,
    keys: &[Key],
    work: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<Duration> {
    let is_done = AtomicBool::new(false);
    let look_up = || {
        let mut longest = Duration::ZERO;
        loop {
            let started = Instant::now();
            ensure!(probe.look_up(keys)? == keys.len(), "a lookup missed");
            longest = longest.max(started.elapsed());
            if is_done.load(Ordering::Relaxed) {
                return Ok(longest);
            }
            thread::sleep(PROBE_INTERVAL);
        }
    };
    thread::scope(|scope| {
        let (lookups, result) = (scope.spawn(look_up), work());
        is_done.store(true, Ordering::Relaxed);
        result.and(lookups.join().map_err(|_| anyhow!("the lookups' thread failed"))?)
    })
}

pub fn run(launcher: &Launcher, options: &Options) -> anyhow::Result<()> {
    let &Options { blocks, prompt_blocks, samples, json, .. } = options;
    let rounds = progress("rounds".into(), samples as usize)?.wrap_iter(0..samples);
    let rounds: Vec<_> = rounds.map(|_| run_round(launcher, options)).collect::<Result<_, _>>()?;
    let row = |(number, (during, _)): (usize, (&'static str, Work))| {
        let times = Vec::from_iter(rounds.iter().map(|round| round[number]));
        let worst_ms = times.iter().copied().fold(0.0, f64::max);
        let target_ms = if during == "takeover" { TAKEOVER_TARGET_MS } else { TARGET_MS };
        let longest_ms = Estimate::of(&times);
        let verdict = verdict(worst_ms <= target_ms, longest_ms.low > target_ms);
        Row { during, longest_ms, worst_ms, target_ms, verdict }
    };
    let (host, rows) = (Host::describe(), WORKS.into_iter().enumerate().map(row).collect());
    let report = Report { basis: "measured", host, blocks, prompt_blocks, samples, rows };
    output::print(&report, json, describe)
}

fn describe(Report { host, blocks, samples, rows, .. }: &Report) -> String {
    let rows = rows.iter().map(|row| {
        let (worst, target) = (format!("{:.1}", row.worst_ms), row.target_ms);
        let target = format!("<= {target}: {}", row.verdict);
        vec![row.during.into(), row.longest_ms.to_string(), worst, target]
    });
    let table = output::table(&["DURING", "MEDIAN (95%)", "WORST", "TARGET"], rows);
    format!(
        "Measured on {host}.\nThe longest lookup in each of {samples} rounds, in milliseconds, \
         beside {blocks} blocks of another model.\n\n{table}"
    )
}
