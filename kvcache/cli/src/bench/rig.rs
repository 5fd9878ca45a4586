//! A private daemon for a benchmark, and the workers that use it.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, ensure};
use kvcache_client::{Direction, Job, Worker};
use kvcache_core::{ByteSize, Key, Namespace};
use kvcache_daemon::Settings;
use kvcache_proto::v1::Tier;
use kvcache_transfer::Layout;
use serde::Serialize;
use tempfile::TempDir;

use super::stats::verdict;
use crate::child_daemon::{ChildDaemon, Launcher};
use crate::{procfs, status};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Rig {
    daemon: ChildDaemon,
    socket: PathBuf,
    _folder: TempDir,
}

impl Rig {
    /// Returns once the whole pool is there.
    pub fn start(launcher: &Launcher, pool_bytes: u64) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new().prefix("kvcache-bench-").tempdir()?;
        let (socket, log) = (folder.path().join("kvcache.sock"), folder.path().join("log"));
        let settings = Settings { socket: socket.clone(), dram: ByteSize(pool_bytes) };
        let with_log = |error| {
            let log = fs::read_to_string(&log).unwrap_or_default();
            anyhow::anyhow!("{error:#}. Its log:\n{}", log.trim_end())
        };
        let daemon = ChildDaemon::start(launcher, &settings, File::create(&log)?.into());
        let rig = Self { daemon: daemon.map_err(with_log)?, socket, _folder: folder };
        rig.wait_for_pool().map_err(with_log)?;
        Ok(rig)
    }

    pub fn attach(
        &self,
        layout: Layout,
        block_tokens: u32,
        threads: NonZeroUsize,
    ) -> anyhow::Result<Rank> {
        let shard_bytes = vec![layout.page_bytes().try_into().context("a block is too large")?];
        let namespace =
            Namespace { digest: rand::random(), model: "bench".into(), block_tokens, shard_bytes };
        let worker = Worker::new(&self.socket, "bench".into(), layout.into(), 0, threads)?;
        worker.client().attached(PATIENCE)?;
        Ok(Rank { worker, namespace })
    }

    pub fn memory(&self) -> anyhow::Result<DaemonMemory> {
        let path = format!("/proc/{}/status", self.daemon.pid());
        let bytes =
            |name| Some(procfs::field(&path, name)?.split(' ').next()?.parse::<u64>().ok()? << 10);
        let peak_bytes = bytes("VmHWM").with_context(|| format!("cannot read {path}"))?
            + bytes("HugetlbPages").unwrap_or(0);
        let Tier { capacity_bytes: pool_bytes, used_bytes, blocks, .. } = self.dram()?;
        let target_bytes = pool_bytes + (64 << 20) + 512 * blocks;
        let verdict = verdict(peak_bytes <= target_bytes, peak_bytes > target_bytes);
        Ok(DaemonMemory { pool_bytes, used_bytes, blocks, peak_bytes, target_bytes, verdict })
    }

    fn dram(&self) -> anyhow::Result<Tier> {
        status::fetch(&self.socket)?.tiers.remove("dram").context("the daemon has no DRAM tier")
    }

    fn wait_for_pool(&self) -> anyhow::Result<()> {
        let (mut ready, mut grew) = (0, std::time::Instant::now());
        loop {
            let dram = self.dram()?;
            if dram.ready_bytes == dram.capacity_bytes {
                return Ok(());
            } else if dram.ready_bytes > ready {
                (ready, grew) = (dram.ready_bytes, std::time::Instant::now());
            }
            ensure!(grew.elapsed() < PATIENCE, "the daemon's pool stopped growing");
            thread::sleep(Duration::from_millis(20));
        }
    }
}

/// What an engine's worker would be.
pub struct Rank {
    pub worker: Worker,
    namespace: Namespace,
}

impl Rank {
    pub fn job(&self, direction: Direction, keys: &[Key], pages: &[u32]) -> Job {
        let (namespace, keys, pages) = (self.namespace.clone(), keys.to_vec(), pages.to_vec());
        Job { id: 0, direction, parent: namespace.digest, namespace, keys, pages }
    }

    /// Queues `jobs` together, as one step of an engine does. Fails unless every block was moved.
    pub fn complete(&self, jobs: impl IntoIterator<Item = Job>) -> anyhow::Result<()> {
        let (mut running, mut wanted, mut moved) = (0, 0, 0);
        for job in jobs {
            (running, wanted) = (running + 1, wanted + job.keys.len());
            self.worker.submit(job);
        }
        while running > 0 {
            let outcomes = self.worker.take_outcomes(PATIENCE);
            ensure!(!outcomes.is_empty(), "a copy stalled");
            for outcome in outcomes {
                (running, moved) = (running - 1, moved + outcome.blocks?);
            }
        }
        ensure!(moved == wanted, "only {moved} of {wanted} blocks were moved");
        Ok(())
    }
}

/// The daemon's peak resident size, against pool + 64 MiB + 512 bytes a block.
#[derive(Debug, Serialize)]
pub struct DaemonMemory {
    pool_bytes: u64,
    used_bytes: u64,
    blocks: u64,
    peak_bytes: u64,
    target_bytes: u64,
    verdict: &'static str,
}

impl fmt::Display for DaemonMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let beyond_pool = |bytes: u64| ByteSize(bytes.saturating_sub(self.pool_bytes));
        write!(
            f,
            "Daemon memory, {} blocks in {} of {}: pool + {} at its peak, against pool + {}: {}",
            self.blocks,
            ByteSize(self.used_bytes),
            ByteSize(self.pool_bytes),
            beyond_pool(self.peak_bytes),
            beyond_pool(self.target_bytes),
            self.verdict,
        )
    }
}
