//! A private daemon with one tier under test. It checks that each load really used that tier.

use std::num::NonZeroUsize;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use kvcache_client::Direction;
use kvcache_core::ByteSize;
use kvcache_daemon::Settings;
use kvcache_proto::v1;
use kvcache_transfer::gpu::Paths;
use serde::Serialize;

use super::loads::{self, Pass};
use super::prompts::{Prompt, Prompts};
use super::rounds::check_interrupt;
use super::samples::Timing;
use super::scratch::{Place, Scratch};
use crate::bench::daemon::{BenchDaemon, MODEL, Rank, TIMEOUT};
use crate::{Launcher, admin};

/// This is also the precision of a store's time, below DRAM.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const PIN_TIMEOUT: Duration = Duration::from_secs(10);
/// The HBM pool gets this much more than the blocks need, for its own records.
const HBM_SPARE_BYTES: u64 = 32 << 20;
const QUEUED_STORES_MAX: usize = 64;

#[derive(Clone, Debug)]
pub enum Tier {
    Hbm,
    Dram,
    Lower(Place),
}

impl Tier {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Hbm => "hbm",
            Self::Dram => "dram",
            Self::Lower(Place::Disk(_)) => "disk",
            Self::Lower(Place::Remote(_)) => "remote",
        }
    }
}

/// The totals of all loads, those of warm-ups too.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Proof {
    /// What the daemon counted as read from the tier. It equals what the engine loaded.
    pub loaded_bytes: u64,
    /// What was compared with the bytes that had been stored.
    pub verified_bytes: u64,
    /// For a disk, the loaded bytes that the kernel counted as read from storage.
    pub device_bytes: Option<u64>,
}

/// The fields drop in order, so the daemon stops before what it wrote is removed.
pub struct Rig<'a> {
    /// A worker for each number of threads, from the least. A GPU has one worker, and no threads.
    pub ranks: Vec<(Option<usize>, Rank)>,
    daemon: BenchDaemon,
    scratch: Option<Scratch>,
    tier: &'a Tier,
    prompts: &'a Prompts,
    pub proof: Proof,
}

impl<'a> Rig<'a> {
    pub fn start(
        launcher: &Launcher,
        tier: &'a Tier,
        prompts: &'a Prompts,
        threads: &[NonZeroUsize],
        gpu: Option<&Paths>,
    ) -> anyhow::Result<Self> {
        let (room, digest) = (prompts.sizes.room(), rand::random());
        let scratch = match tier {
            Tier::Lower(place) => Some(Scratch::new(launcher, place, digest)?),
            _ => None,
        };
        let daemon = match (tier, gpu) {
            (Tier::Hbm, Some(paths)) => {
                let hbm = ByteSize(room.0 + HBM_SPARE_BYTES);
                BenchDaemon::start_with_hbm(launcher, room.0, hbm, paths.device().info())?
            }
            _ => BenchDaemon::start_as(launcher, |socket| {
                let mut settings = Settings::new(socket, room);
                scratch.iter().for_each(|scratch| scratch.configure(&mut settings, room));
                settings
            })?,
        };
        let attach = |&count: &NonZeroUsize| {
            anyhow::Ok((Some(count.get()), daemon.attach(prompts.layout()?, 16, count)?))
        };
        let mut ranks = match gpu {
            Some(paths) => vec![(None, daemon.attach_gpu(prompts.layout()?, paths)?)],
            None => threads.iter().map(attach).collect::<Result<_, _>>()?,
        };
        ranks.iter_mut().for_each(|(_, rank)| rank.namespace.digest = digest);
        let rig = Self { ranks, daemon, scratch, tier, prompts, proof: Proof::default() };
        match tier {
            Tier::Lower(Place::Disk(_)) => ensure!(
                !rig.location()?.contains("(buffered"),
                "its file system does not allow direct I/O, so reads would come from the page cache"
            ),
            Tier::Lower(Place::Remote(_)) => rig.try_deleting()?,
            _ => {}
        }
        Ok(rig)
    }

    /// Stops the daemon, and removes all that it wrote.
    pub fn finish(self) -> anyhow::Result<()> {
        drop((self.ranks, self.daemon));
        self.scratch.map_or(Ok(()), Scratch::remove)
    }

    /// The daemon's description of a lower tier.
    pub fn location(&self) -> anyhow::Result<String> {
        Ok(self.counters()?.location)
    }

    /// Times the stores until the tier has every block. The daemon must not have them yet.
    pub fn store(&self, prompts: &[Prompt]) -> anyhow::Result<Timing> {
        let rank = self.widest_rank();
        let job = |prompt: &Prompt| rank.job(Direction::Store, prompt.keys, prompt.pages);
        let mut jobs = Vec::from_iter(prompts.iter().map(job)).into_iter();
        let (bytes, before, started) = (self.bytes(prompts), self.counters()?, Instant::now());
        while jobs.len() > 0 {
            rank.complete(jobs.by_ref().take(QUEUED_STORES_MAX))?;
        }
        if self.scratch.is_some() {
            self.wait_for_writes(before.stored_bytes + bytes as u64)?;
        }
        Ok(Timing::since(started, bytes))
    }

    /// Lets the same blocks be stored again. Valkey overwrites its values, but a bucket keeps the
    /// packs that it has, so those are deleted.
    pub fn prepare_to_store_again(&self) -> anyhow::Result<()> {
        self.clear(matches!(self.tier, Tier::Lower(Place::Remote(own)) if own.address.is_s3()))
    }

    /// Does what a serving engine's first loads would: they pin the pool, and fill an HBM tier.
    /// Returns the worker's warnings.
    pub fn warm_up_gpu(&self, stored: &[Prompt], may_pin: bool) -> anyhow::Result<Vec<String>> {
        let (worker, started) = (&self.widest_rank().worker, Instant::now());
        let (mut warnings, bytes) = (worker.take_warnings(), self.bytes(stored) as u64);
        // A worker warns when its pinning is refused, and then waiting is of no use.
        let is_refused =
            |warnings: &[String]| warnings.iter().any(|own| own.contains("not pinned"));
        while may_pin
            && worker.pin_cost().host_bytes < bytes
            && !is_refused(&warnings)
            && started.elapsed() < PIN_TIMEOUT
        {
            warnings.extend(worker.take_warnings());
            check_interrupt()?;
            thread::sleep(POLL_INTERVAL);
        }
        if matches!(self.tier, Tier::Hbm) {
            loads::run(self.widest_rank(), stored, 1)?;
        } else if worker.pin_cost().host_bytes < bytes {
            warnings.push("the pool was not all pinned, which slows its copies".into());
        }
        warnings.extend(worker.take_warnings());
        Ok(warnings)
    }

    /// Loads the prompts with one of [`Self::ranks`]. To `verify` them, they must fill the pages.
    pub fn load(
        &mut self,
        rank: usize,
        prompts: &[Prompt],
        depth: usize,
        verify: bool,
    ) -> anyhow::Result<Pass> {
        if self.scratch.is_some() {
            self.empty_dram()?;
        }
        self.daemon.wait_for_leases(0)?;
        let (before, read_before) = (self.counters()?, self.daemon.storage_read_bytes());
        let load = || loads::run(&self.ranks[rank].1, prompts, depth);
        let pass = if verify { self.prompts.verify(load) } else { load() };
        // A fault of the tier explains a failed load better than the load's own error does.
        let pass = pass.or_else(|error| self.counters().and(Err(error)))?;
        self.daemon.wait_for_leases(0)?;
        let counted = self.counters()?.loaded_bytes - before.loaded_bytes;
        let bytes = pass.whole.bytes as u64;
        ensure!(counted == bytes, "the engine loaded {bytes} bytes, but the tier gave {counted}");
        self.proof.loaded_bytes += bytes;
        self.proof.verified_bytes += if verify { bytes } else { 0 };
        if matches!(self.tier, Tier::Lower(Place::Disk(_))) {
            let read = self.daemon.storage_read_bytes().zip(read_before);
            let read = read.map_or(0, |(after, before)| after.saturating_sub(before));
            *self.proof.device_bytes.get_or_insert(0) += read.min(bytes);
        }
        Ok(pass)
    }

    fn widest_rank(&self) -> &Rank {
        &self.ranks[self.ranks.len() - 1].1
    }

    fn bytes(&self, prompts: &[Prompt]) -> usize {
        prompts.iter().map(|prompt| prompt.keys.len() * self.prompts.sizes.block_bytes).sum()
    }

    /// Fails if the tier has a fault, or has lost a block.
    fn counters(&self) -> anyhow::Result<v1::Tier> {
        let tier = self.daemon.tier(self.tier.name())?;
        ensure!(tier.fault.is_empty(), "{}", tier.fault);
        ensure!(tier.corrupt_blocks == 0, "{} blocks failed their checksum", tier.corrupt_blocks);
        ensure!(tier.dropped_blocks == 0, "it did not take {} blocks", tier.dropped_blocks);
        Ok(tier)
    }

    fn wait_for_writes(&self, total_bytes: u64) -> anyhow::Result<()> {
        let (mut written, mut progressed) = (0, Instant::now());
        loop {
            match self.counters()?.stored_bytes {
                bytes if bytes >= total_bytes => return Ok(()),
                bytes if bytes > written => (written, progressed) = (bytes, Instant::now()),
                _ if progressed.elapsed() > TIMEOUT => bail!("its writes stalled"),
                _ => {}
            }
            check_interrupt()?;
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn clear(&self, remote: bool) -> anyhow::Result<()> {
        // Naming the model limits the clear to this run's namespace.
        let request = v1::ClearRequest { model: MODEL.into(), all: false, remote };
        admin::call_at(&self.daemon.socket, async |mut rpc| rpc.clear(request).await).map(drop)
    }

    /// Writes and deletes one block, so that a store which refuses to delete gets no more.
    fn try_deleting(&self) -> anyhow::Result<()> {
        self.store(&[self.prompts.long(1)])?;
        self.clear(true).context("the benchmark could not delete its blocks afterwards")
    }

    /// A quota of zero evicts the blocks from DRAM alone, where a clear would empty the disk too.
    fn empty_dram(&self) -> anyhow::Result<()> {
        let set_quota = |bytes| {
            let request = v1::SetQuotaRequest { model: MODEL.into(), bytes };
            admin::call_at(&self.daemon.socket, async |mut rpc| rpc.set_quota(request).await)
        };
        let started = Instant::now();
        set_quota(Some(0))?;
        while self.daemon.tier("dram")?.blocks > 0 {
            check_interrupt()?;
            ensure!(started.elapsed() < TIMEOUT, "the daemon did not empty its pool");
            thread::sleep(POLL_INTERVAL);
            set_quota(Some(0))?;
        }
        set_quota(None).map(drop)
    }
}
