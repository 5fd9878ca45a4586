//! Tests GPU copies on this host's hardware, with the real client and a temporary daemon.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kvcache_client::{Direction, Job};
use kvcache_core::{ByteSize, Key};
use kvcache_transfer::gpu::{Device, Driver, GpuInfo, Method, Paths, Workload};
use kvcache_transfer::{Layout, Memory};

use super::Finding;
use super::layouts::Shape;
use crate::Launcher;
use crate::bench::daemon::{BenchDaemon, Rank, TIMEOUT};

const DRAM_BYTES: u64 = 64 << 20;
const HBM: ByteSize = ByteSize(256 << 20);
/// How long one simulated model kernel runs. This is far longer than a call to the daemon, so a
/// copy that fails to wait for the model finishes first, and is caught.
const KERNEL_TIME: Duration = Duration::from_millis(200);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const BLOCKS: u32 = 16;
const LAYERS: usize = 4;
const RUN_BYTES: usize = 16 << 10;
const BYTES: usize = BLOCKS as usize * LAYERS * RUN_BYTES;

const REPORT_IT: &str = "do not cache on this GPU until this passes; please report it";
const NO_HBM: &str = "leave out --hbm on this host";

/// Tests the GPUs in parallel, so that eight GPUs take as long as one.
pub fn test_all(launcher: &Launcher, driver: &Arc<Driver>, gpus: &[GpuInfo]) -> Vec<Finding> {
    thread::scope(|scope| {
        let threads: Vec<_> =
            gpus.iter().map(|gpu| scope.spawn(move || test(launcher, driver, gpu))).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.flat_map(|found| found.unwrap_or_else(|p| std::panic::resume_unwind(p))).collect()
    })
}

fn test(launcher: &Launcher, driver: &Arc<Driver>, gpu: &GpuInfo) -> Vec<Finding> {
    let on_gpu = |text: String| format!("{}: {text}", gpu.uuid);
    let checked = Device::open(driver, gpu.ordinal).and_then(|d| Paths::check(&d, Method::Auto));
    let paths = match checked {
        Ok(paths) => paths,
        Err(error) => {
            return vec![Finding::failure("copy paths", on_gpu(error.to_string()), REPORT_IT)];
        }
    };
    let mut findings = vec![Finding::ok("copy paths", on_gpu(paths.to_string()))];
    findings.extend(paths.faults().iter().map(|fault| {
        let remedy = "caching still works, but more slowly; a newer driver may fix it";
        Finding::warning("copy paths", on_gpu(fault.clone()), remedy)
    }));
    let test = SelfTest { launcher, paths };
    let results = [
        ("layouts", test.layouts(), REPORT_IT),
        ("stream order", test.stream_order(), REPORT_IT),
        ("HBM tier", test.hbm_tier(), NO_HBM),
        ("daemon kill", test.daemon_kill(), NO_HBM),
    ];
    findings.extend(results.map(|(check, result, remedy)| match result {
        Ok(detail) => Finding::ok(check, on_gpu(detail)),
        Err(error) if error.is::<Inconclusive>() => {
            let remedy = "run it again on an idle GPU, and on AMD with GPU_MAX_HW_QUEUES=8";
            Finding::warning(check, on_gpu(error.to_string()), remedy)
        }
        Err(error) => Finding::failure(check, on_gpu(format!("{error:#}")), remedy),
    }));
    findings
}

#[derive(Debug, thiserror::Error)]
#[error("inconclusive: even a store that was told not to wait ran after the model")]
struct Inconclusive;

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rand::fill(&mut bytes[..]);
    bytes
}

fn random_keys(count: usize) -> Vec<Key> {
    (0..count).map(|_| rand::random()).collect()
}

struct SelfTest<'a> {
    launcher: &'a Launcher,
    paths: Paths,
}

/// A simulated engine, whose pages together hold one prompt.
struct Engine {
    rank: Rank,
    memory: Arc<Memory>,
}

impl Engine {
    fn job(&self, direction: Direction, keys: &[Key]) -> Job {
        self.rank.job(direction, keys, &Vec::from_iter(0..BLOCKS))
    }

    fn has(&self, expected: &[u8]) -> anyhow::Result<bool> {
        Ok(self.memory.download(0, BYTES)? == expected)
    }

    fn reload(&self, keys: &[Key]) -> anyhow::Result<()> {
        self.memory.upload(0, &vec![0; BYTES])?;
        self.rank.complete([self.job(Direction::Load, keys)])
    }
}

impl SelfTest<'_> {
    fn device(&self) -> &Device {
        self.paths.device()
    }

    fn filled(&self, content: &[u8]) -> anyhow::Result<Arc<Memory>> {
        let memory = Memory::on_gpu(self.device(), content.len())?;
        memory.upload(0, content)?;
        Ok(memory.into())
    }

    fn engine(&self, daemon: &BenchDaemon, content: &[u8]) -> anyhow::Result<Engine> {
        let memory = self.filled(content)?;
        let rank = daemon.attach_gpu(Layout::layered(&memory, LAYERS, RUN_BYTES)?, &self.paths)?;
        Ok(Engine { rank, memory })
    }

    fn layouts(&self) -> anyhow::Result<String> {
        // Some pages are adjacent in both source and target, which tests the merging of copies.
        let (from, to) = ([3, 4, 5, 23, 0, 11], [7, 8, 9, 0, 23, 2]);
        let (daemon, mut trips) = (BenchDaemon::start(self.launcher, DRAM_BYTES)?, 0);
        for method in [Method::Plain, Method::Dma, Method::Kernel] {
            let Some(paths) = self.paths.only(method) else { continue };
            for shape in Shape::all() {
                let (content, mut expected) = (random_bytes(shape.bytes()), vec![0; shape.bytes()]);
                let (memory, keys) = (self.filled(&content)?, random_keys(from.len()));
                let rank = daemon.attach_gpu(shape.layout(&memory)?, &paths)?;
                rank.complete([rank.job(Direction::Store, &keys, &from)])?;
                memory.upload(0, &expected)?;
                rank.complete([rank.job(Direction::Load, &keys, &to)])?;
                for (from, to) in from.into_iter().zip(to) {
                    shape.copy_page((&content, from), (&mut expected, to));
                }
                let exact = memory.download(0, shape.bytes())? == expected;
                ensure!(exact, "wrong bytes by {method:?} for {shape:?}");
                trips += 1;
            }
        }
        Ok(format!("{trips} round trips were exact, covering every layout and copy method"))
    }

    fn stream_order(&self) -> anyhow::Result<String> {
        let daemon = BenchDaemon::start(self.launcher, DRAM_BYTES)?;
        let [old, new] = [(); 2].map(|()| random_bytes(BYTES));
        let (engine, written) = (self.engine(&daemon, &old)?, self.filled(&new)?);
        let mut model = Workload::new(self.device(), 1, KERNEL_TIME)?;
        // The model is busy, and then writes `new` into the pages that the job is for.
        let mut race = |direction, keys: &[Key], waits: bool| -> anyhow::Result<()> {
            engine.memory.upload(0, &old)?;
            (0..3).try_for_each(|_| model.queue_compute())?;
            model.queue_copy(&written, &engine.memory)?;
            let after = waits.then(|| model.fence()).transpose()?.map(Arc::new);
            engine.rank.complete([Job { after, ..engine.job(direction, keys) }])?;
            Ok(model.drain()?)
        };
        let [ordered, unordered, before] = [(); 3].map(|()| random_keys(BLOCKS as usize));

        engine.rank.complete([engine.job(Direction::Store, &before)])?;
        race(Direction::Load, &before, true)?;
        ensure!(engine.has(&old)?, "the model overwrote a load that should have waited for it");
        race(Direction::Store, &ordered, true)?;
        engine.reload(&ordered)?;
        ensure!(engine.has(&new)?, "a store read its pages before the model had written them");
        race(Direction::Store, &unordered, false)?;
        engine.reload(&unordered)?;
        ensure!(!engine.has(&new)?, Inconclusive);
        Ok("loads and stores wait for the model's kernels".into())
    }

    /// Starts a daemon, and has one engine promote `content` to its HBM tier. Returns a second
    /// engine of the same model, whose pages are zero.
    fn promoted(&self, content: &[u8], keys: &[Key]) -> anyhow::Result<(BenchDaemon, Engine)> {
        let daemon =
            BenchDaemon::start_with_hbm(self.launcher, DRAM_BYTES, HBM, self.device().info())?;
        let first = self.engine(&daemon, content)?;
        first.rank.complete([first.job(Direction::Store, keys)])?;
        first.reload(keys)?;
        daemon.wait_for_leases(0)?;
        let mut second = self.engine(&daemon, &vec![0; BYTES])?;
        second.rank.namespace = first.rank.namespace.clone();
        let warnings = second.rank.worker.take_warnings();
        let promoted = daemon.tier("hbm")?.stored_bytes;
        ensure!(promoted == BYTES as u64, "nothing was promoted: {}", warnings.join("; "));
        Ok((daemon, second))
    }

    fn hbm_tier(&self) -> anyhow::Result<String> {
        let (content, keys) = (random_bytes(BYTES), random_keys(BLOCKS as usize));
        let (daemon, engine) = self.promoted(&content, &keys)?;
        engine.reload(&keys)?;
        daemon.wait_for_leases(0)?;
        ensure!(daemon.tier("hbm")?.loaded_bytes == BYTES as u64, "the load did not use the tier");
        ensure!(engine.has(&content)?, "the tier gave wrong bytes");
        Ok("one worker loaded blocks that another had put in the HBM pool".into())
    }

    fn daemon_kill(&self) -> anyhow::Result<String> {
        let (content, keys) = (random_bytes(BYTES), random_keys(BLOCKS as usize));
        let (mut daemon, engine) = self.promoted(&content, &keys)?;
        let mut model = Workload::new(self.device(), 1, KERNEL_TIME)?;
        let held = self.device().memory()?.0;
        (0..5).try_for_each(|_| model.queue_compute())?;
        let after = Some(model.fence()?.into());
        engine.rank.worker.submit([Job { after, ..engine.job(Direction::Load, &keys) }]);
        daemon.wait_for_leases(1)?;
        daemon.kill()?;
        let outcome = engine.rank.worker.take_outcomes(TIMEOUT).pop().context("a load hung")?;
        let whole = outcome.blocks? == keys.len() && engine.has(&content)?;
        ensure!(whole, "killing the daemon broke a load from the HBM pool");
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while self.device().memory()?.0 < held + HBM.0 / 2 {
            ensure!(
                Instant::now() < deadline,
                "the HBM pool was not freed, or another process took the memory"
            );
            thread::sleep(Duration::from_millis(20));
        }
        Ok("a load in progress completed, and the HBM pool was then freed".into())
    }
}
