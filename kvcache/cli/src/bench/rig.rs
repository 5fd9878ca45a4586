//! A private daemon for a benchmark or a check, and the workers that use it.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, ensure};
use kvcache_client::{Direction, Job, Worker};
use kvcache_core::{ByteSize, Key, Namespace};
use kvcache_daemon::Settings;
use kvcache_proto::v1::Tier;
use kvcache_transfer::Layout;
use kvcache_transfer::gpu::{GpuInfo, Paths};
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
        Self::start_as(launcher, |socket| Settings::new(socket, ByteSize(pool_bytes)))
    }

    pub fn start_with_hbm(
        launcher: &Launcher,
        pool_bytes: u64,
        hbm: ByteSize,
        gpu: &GpuInfo,
    ) -> anyhow::Result<Self> {
        Self::start_as(launcher, |socket| Settings {
            hbm: Some(hbm),
            hbm_gpus: vec![gpu.uuid.clone()],
            ..Settings::new(socket, ByteSize(pool_bytes))
        })
    }

    fn start_as(
        launcher: &Launcher,
        settings: impl FnOnce(PathBuf) -> Settings,
    ) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new().prefix("kvcache-bench-").tempdir()?;
        let (socket, log) = (folder.path().join("kvcache.sock"), folder.path().join("log"));
        let settings = settings(socket.clone());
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
        let page_bytes = layout.page_bytes();
        let worker = Worker::new(&self.socket, "bench".into(), layout.into(), 0, threads)?;
        Rank::new(worker, page_bytes, block_tokens)
    }

    pub fn attach_gpu(&self, layout: Layout, paths: &Paths) -> anyhow::Result<Rank> {
        let page_bytes = layout.page_bytes();
        let worker = Worker::on_gpu(&self.socket, "bench".into(), layout.into(), 0, paths.clone())?;
        worker.prepare_gpu(PATIENCE);
        Rank::new(worker, page_bytes, 16)
    }

    pub fn kill(&mut self) -> anyhow::Result<()> {
        Ok(self.daemon.kill()?)
    }

    pub fn wait_for_leases(&self, count: u64) -> anyhow::Result<()> {
        let deadline = Instant::now() + PATIENCE / 6;
        while status::fetch(&self.socket)?.leases != count {
            ensure!(Instant::now() < deadline, "the daemon never had {count} lease(s)");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn memory(&self) -> anyhow::Result<DaemonMemory> {
        let path = format!("/proc/{}/status", self.daemon.pid());
        let bytes =
            |name| Some(procfs::field(&path, name)?.split(' ').next()?.parse::<u64>().ok()? << 10);
        let peak_bytes = bytes("VmHWM").with_context(|| format!("cannot read {path}"))?
            + bytes("HugetlbPages").unwrap_or(0);
        let Tier { capacity_bytes: pool_bytes, used_bytes, blocks, .. } = self.tier("dram")?;
        let target_bytes = pool_bytes + (64 << 20) + 512 * blocks;
        let verdict = verdict(peak_bytes <= target_bytes, peak_bytes > target_bytes);
        Ok(DaemonMemory { pool_bytes, used_bytes, blocks, peak_bytes, target_bytes, verdict })
    }

    pub fn tier(&self, name: &str) -> anyhow::Result<Tier> {
        status::fetch(&self.socket)?.tiers.remove(name).context("the daemon lacks a tier")
    }

    fn wait_for_pool(&self) -> anyhow::Result<()> {
        let (mut ready, mut grew) = (0, Instant::now());
        loop {
            let dram = self.tier("dram")?;
            if dram.ready_bytes == dram.capacity_bytes {
                return Ok(());
            } else if dram.ready_bytes > ready {
                (ready, grew) = (dram.ready_bytes, Instant::now());
            }
            ensure!(grew.elapsed() < PATIENCE, "the daemon's pool stopped growing");
            thread::sleep(Duration::from_millis(20));
        }
    }
}

/// What an engine's worker would be.
pub struct Rank {
    pub worker: Worker,
    pub namespace: Namespace,
}

impl Rank {
    fn new(worker: Worker, page_bytes: usize, block_tokens: u32) -> anyhow::Result<Self> {
        let namespace = Namespace {
            digest: rand::random(),
            model: "bench".into(),
            block_tokens,
            shard_bytes: vec![page_bytes.try_into().context("a block is too large")?],
            shard_nodes: Vec::new(),
        };
        worker.client().attached(PATIENCE)?;
        Ok(Self { worker, namespace })
    }

    pub fn job(&self, direction: Direction, keys: &[Key], pages: &[u32]) -> Job {
        let (namespace, keys, pages) = (self.namespace.clone(), keys.to_vec(), pages.to_vec());
        Job { id: 0, direction, parent: namespace.digest, namespace, keys, pages, after: None }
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
