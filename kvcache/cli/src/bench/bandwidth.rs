//! `kvcache bench bandwidth`: compares real loads and stores with the ceiling, which is the speed
//! of one contiguous copy of the same size.

mod arms;
mod gpu;
mod gpu_arms;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, value_parser};
use kvcache_client::Direction;
use kvcache_core::ByteSize;
use kvcache_transfer::HostEngine;
use serde::Serialize;

use self::arms::{Contiguous, Pace, Scattered};
use super::daemon::{BenchDaemon, DaemonMemory};
use super::host::Host;
use super::plot::Plot;
use super::progress;
use super::stats::{Estimate, SAMPLES_MAX, SAMPLES_MIN};
use crate::{Launcher, output};

const WARM_UP_ROUNDS: usize = 2;
/// No target applies to a smaller working set, since the CPU's caches would hold too much of it.
const TARGET_WORKING_SET: ByteSize = ByteSize(1 << 30);

#[derive(Debug, Args)]
pub struct Options {
    /// Measure copies to and from a GPU: the first, or the one named
    #[arg(long, value_name = "UUID", num_args = 0..=1, conflicts_with_all = ["threads", "job_size"])]
    gpu: Option<Option<String>>,
    /// The page sizes to measure. A page is the contiguous bytes of one layer of a block [default:
    /// 4KiB,16KiB,32KiB,128KiB,1MiB, and 4MiB on a GPU]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    page_sizes: Vec<ByteSize>,
    /// The number of layers. A block has one page in each layer's tensor
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u32).range(1..=1024))]
    layers: u32,
    /// The bytes that one sample moves. The benchmark needs three times as much memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    working_set: ByteSize,
    /// The most bytes that one load or store moves
    #[arg(long, value_name = "SIZE", default_value = "128MiB")]
    job_size: ByteSize,
    /// The number of copy threads [default: the number of cores, up to 8]
    #[arg(long, value_parser = value_parser!(u32).range(1..=256))]
    threads: Option<u32>,
    /// The number of samples of each measurement
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(SAMPLES_MIN..=SAMPLES_MAX))]
    samples: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Also plot the results to an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

impl Options {
    fn page_sizes(&self) -> Vec<ByteSize> {
        if !self.page_sizes.is_empty() {
            return self.page_sizes.clone();
        }
        let kib = [4, 16, 32, 128, 1024].into_iter().chain(self.gpu.is_some().then_some(4096));
        kib.map(|kib| ByteSize(kib << 10)).collect()
    }
}

#[derive(Serialize)]
struct Report {
    basis: &'static str,
    host: Host,
    /// The copy kernels that the rows used, joined by commas.
    kernel: String,
    threads: NonZeroUsize,
    layers: u32,
    working_set_bytes: u64,
    job_bytes: u64,
    samples: u32,
    rows: Vec<Row>,
    daemon_memory: DaemonMemory,
}

#[derive(Serialize)]
struct Row {
    direction: &'static str,
    page_bytes: u64,
    /// The copy kernel that the tuner chose, or `None` if too little was copied for it to choose.
    kernel: Option<String>,
    #[serde(flatten)]
    speed: Speed,
    ceiling_method: String,
    /// The ratio when each job is submitted only after the previous one ends.
    one_at_a_time: Estimate,
}

/// A median speed beside its ceiling, both in 10^9 bytes a second.
#[derive(Serialize)]
struct Speed {
    gbps: f64,
    ceiling_gbps: f64,
    ratio: Estimate,
    target: Option<f64>,
    verdict: Option<&'static str>,
}

impl Speed {
    const HEADER: [&str; 4] = ["GB/S", "CEILING", "RATIO (95%)", "TARGET"];

    fn new(rates: &[f64], ceilings: &[f64], target: Option<f64>) -> Self {
        let [gbps, ceiling_gbps] = [rates, ceilings].map(|samples| Estimate::of(samples).median);
        let ratio = Estimate::paired_ratio(rates, ceilings);
        Self { gbps, ceiling_gbps, ratio, target, verdict: target.map(|at| ratio.at_least(at)) }
    }

    fn cells(&self) -> Vec<String> {
        let [gbps, ceiling] = [self.gbps, self.ceiling_gbps].map(|rate| format!("{rate:.1}"));
        let target =
            self.target.zip(self.verdict).map(|(at, verdict)| format!(">= {at}: {verdict}"));
        vec![gbps, ceiling, self.ratio.to_string(), target.unwrap_or_default()]
    }
}

pub fn run(launcher: &Launcher, options: &Options) -> anyhow::Result<()> {
    let Options { layers, working_set, job_size, samples, .. } = *options;
    // On a GPU a load and a store also run at once, and each needs at least one block.
    let blocks = 1 + u64::from(options.gpu.is_some());
    for page in options.page_sizes() {
        ensure!(
            page.0 >= 64 && page.0.is_multiple_of(64),
            "a page of {page} is not a multiple of 64 B"
        );
        ensure!(
            page.0.saturating_mul(blocks * u64::from(layers)) <= working_set.0,
            "{blocks} block(s) of {layers} pages of {page} would be larger than the working set of {working_set}"
        );
    }
    let free = kvcache_daemon::free_memory();
    ensure!(
        working_set.0 <= free.0 / 3,
        "three times {working_set} exceeds the {free} of free memory"
    );
    if let Some(uuid) = &options.gpu {
        return gpu::run(options, uuid.as_deref());
    }
    let threads = (options.threads.and_then(|threads| NonZeroUsize::new(threads as usize)))
        .unwrap_or_else(HostEngine::default_threads);

    let daemon = BenchDaemon::start(launcher, working_set.0.next_multiple_of(4096))?;
    let contiguous = Contiguous::new(working_set.0 as usize, threads)?;
    let mut rows = Vec::new();
    for page in options.page_sizes() {
        let (layers, page_bytes) = (layers as usize, page.0 as usize);
        let mut scattered = Scattered::new(
            &daemon,
            contiguous.engine_memory(),
            layers,
            page_bytes,
            job_size,
            threads,
        )?;
        scattered.verify()?;
        rows.extend(compare(&mut scattered, &contiguous, page, options)?);
    }
    let kernels: BTreeSet<_> = rows.iter().filter_map(|row| row.kernel.as_deref()).collect();
    let report = Report {
        basis: "measured",
        host: Host::describe(),
        kernel: Vec::from_iter(kernels).join(", "),
        threads,
        layers,
        working_set_bytes: working_set.0,
        job_bytes: job_size.0,
        samples,
        rows,
        daemon_memory: daemon.memory()?,
    };
    output::print(&report, options.json, describe)?;
    let mut plot = Plot::default();
    for row in &report.rows {
        plot.add(
            row.direction,
            "scattered pages",
            row.page_bytes,
            row.speed.gbps,
            row.speed.ceiling_gbps,
        );
    }
    let title = format!("Measured on {}", report.host);
    options.plot.iter().try_for_each(|path| plot.write(&title, path))
}

fn compare(
    scattered: &mut Scattered,
    contiguous: &Contiguous,
    page: ByteSize,
    options: &Options,
) -> anyhow::Result<Vec<Row>> {
    let directions = [(Direction::Store, "store"), (Direction::Load, "load")];
    let methods = contiguous.methods();
    // The two scattered arms come after the contiguous ones.
    let (queued, alone, arms) = (methods.len(), methods.len() + 1, methods.len() + 2);
    let mut rates = directions.map(|_| vec![Vec::new(); arms]);
    let rounds = WARM_UP_ROUNDS + options.samples as usize;
    for round in progress(format!("pages of {page}"), rounds)?.wrap_iter(0..rounds) {
        for ((direction, _), rates) in directions.into_iter().zip(&mut rates) {
            for arm in (0..arms).map(|turn| (round + turn) % arms) {
                let rate = match methods.get(arm) {
                    Some(method) => contiguous.gbps(method, direction)?,
                    None if arm == queued => scattered.gbps(direction, Pace::Queued)?,
                    None => scattered.gbps(direction, Pace::OneAtATime)?,
                };
                rates[arm].extend((round >= WARM_UP_ROUNDS).then_some(rate));
            }
        }
    }

    let target = match page.0 {
        _ if options.working_set < TARGET_WORKING_SET => None,
        32_768.. => Some(0.9),
        4096.. => Some(0.75),
        _ => None,
    };
    let row = |((direction, name), rates): ((_, _), Vec<Vec<f64>>)| {
        let median = |arm: usize| Estimate::of(&rates[arm]).median;
        let best = (0..methods.len()).max_by(|&a, &b| median(a).total_cmp(&median(b))).unwrap_or(0);
        Ok(Row {
            direction: name,
            page_bytes: page.0,
            kernel: scattered.kernel(direction)?.map(|kernel| kernel.to_string()),
            speed: Speed::new(&rates[queued], &rates[best], target),
            ceiling_method: methods[best].name.clone(),
            one_at_a_time: Estimate::paired_ratio(&rates[alone], &rates[best]),
        })
    };
    directions.into_iter().zip(rates).map(row).collect()
}

fn describe(report: &Report) -> String {
    let rows = report.rows.iter().map(|row| {
        let case = vec![row.direction.into(), ByteSize(row.page_bytes).to_string()];
        let kernel = row.kernel.clone().unwrap_or_default();
        let rest = vec![row.one_at_a_time.to_string(), kernel, row.ceiling_method.clone()];
        [case, row.speed.cells(), rest].concat()
    });
    let rest = ["ONE JOB AT A TIME", "KERNEL", "CEILING'S METHOD"];
    let header = [&["DIRECTION", "PAGE"][..], &Speed::HEADER, &rest].concat();
    let Report { host, threads, layers, samples, daemon_memory, .. } = report;
    format!(
        "Measured on {host}.\n{threads} thread(s), {layers} page(s) a block, {} in jobs \
         of {}: medians of {samples} pairs.\n\n{}\n\n{daemon_memory}",
        ByteSize(report.working_set_bytes),
        ByteSize(report.job_bytes),
        output::table(&header, rows),
    )
}
