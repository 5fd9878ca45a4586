//! `kvcache bench bandwidth --gpu`: compares each method of copying pages with one large copy.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use kvcache_core::ByteSize;
use kvcache_transfer::gpu::{Device, Driver, Method, Paths, Workload};
use kvcache_transfer::{Direction, Layout, Memory};
use serde::Serialize;

use super::arms::pool_memory;
use super::gpu_arms::Arm;
use super::{Options, Speed, WARM_UP_ROUNDS};
use crate::bench::host::Host;
use crate::bench::plot::Plot;
use crate::bench::progress;
use crate::bench::stats::Estimate;
use crate::output;

/// No target applies to a smaller working set, since a copy's fixed costs would dominate.
const TARGET_WORKING_SET: ByteSize = ByteSize(256 << 20);
/// The thread blocks of the simulated model's kernel: enough to occupy all of the largest GPU.
const MODEL_BLOCKS: usize = 2048;
const MODEL_TIME: Duration = Duration::from_millis(20);
const SLOWDOWN_TARGET: f64 = 1.02;

const DIRECTIONS: [(&str, &[Direction]); 3] = [
    ("store", &[Direction::Store]),
    ("load", &[Direction::Load]),
    ("both", &[Direction::Store, Direction::Load]),
];
const METHODS: [(&str, Method); 3] =
    [("auto", Method::Auto), ("dma", Method::Dma), ("kernel", Method::Kernel)];

#[derive(Serialize)]
struct Report {
    basis: &'static str,
    host: Host,
    gpu: String,
    driver: String,
    /// What `auto` does on this GPU.
    paths: String,
    layers: u32,
    working_set_bytes: u64,
    samples: u32,
    rows: Vec<Row>,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    direction: &'static str,
    page_bytes: u64,
    tier: &'static str,
    memory: &'static str,
    method: &'static str,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    /// If both directions run at once, this is their sum.
    #[serde(flatten)]
    speed: Speed,
    /// The time of a compute kernel during the copies, divided by its time on an idle GPU.
    compute_slowdown: Option<Estimate>,
    slowdown_verdict: Option<&'static str>,
}

pub fn run(options: &Options, uuid: Option<&str>) -> anyhow::Result<()> {
    let driver = Driver::find()?;
    let ordinal = uuid.map(|uuid| driver.gpu_named(uuid)).transpose()?.map_or(0, |gpu| gpu.ordinal);
    let device = Device::open(&driver, ordinal)?;
    let (bytes, free) = (options.working_set.0 as usize, ByteSize(device.memory()?.0));
    ensure!(
        2 * options.working_set.0 < free.0,
        "twice {} exceeds the {free} that is free on {}",
        options.working_set,
        device.info()
    );
    let paths = Paths::check(&device, Method::Auto)?;
    paths.faults().iter().for_each(|fault| tracing::warn!("{fault}"));
    let mut model = Workload::new(&device, MODEL_BLOCKS, MODEL_TIME)
        .inspect_err(|error| tracing::warn!("the slowdown of compute is not measured: {error}"))
        .ok();

    let on_gpu = || Memory::on_gpu(&device, bytes).map(Arc::new);
    let (pages, hbm) = (on_gpu()?, on_gpu()?);
    let (pinned, pageable) = (pool_memory(bytes)?, pool_memory(bytes)?);
    pinned.pin(&device).context("cannot pin the working set")?;
    // Each row has the tier, the kind of memory, the pool to measure, and the pool for its ceiling.
    let pools = [
        ("dram", "pinned", &pinned, &pinned),
        ("dram", "pageable", &pageable, &pinned),
        ("hbm", "device", &hbm, &hbm),
    ];
    let plain = paths.only(Method::Plain).context("there is no plain path")?;
    let (sizes, mut rows) = (options.page_sizes(), Vec::new());
    let bar = progress("cases".into(), pools.len() * DIRECTIONS.len() * sizes.len())?;
    for (tier, memory, pool, ceiling_pool) in pools {
        for (direction, directions) in DIRECTIONS {
            let whole = Layout::layered(&pages, 1, bytes / directions.len())?;
            let mut ceiling = Arm::new(&plain, directions, whole, ceiling_pool)?;
            for &ByteSize(page_bytes) in &sizes {
                // A kernel cannot reach pageable memory.
                for (method, how) in
                    METHODS.into_iter().filter(|m| memory != "pageable" || m.0 == "dma")
                {
                    let Some(paths) = paths.only(how) else { continue };
                    let layout =
                        Layout::layered(&pages, options.layers as usize, page_bytes as usize)?;
                    let mut arm = Arm::new(&paths, directions, layout, pool)?;
                    let case = Case { direction, page_bytes, tier, memory, method };
                    let row = compare(case, [&mut arm, &mut ceiling], model.as_mut(), options)?;
                    // Without a terminal, each row is logged so that an interrupted run keeps it.
                    if bar.is_hidden() {
                        let (page, ratio) = (ByteSize(page_bytes), row.speed.ratio);
                        tracing::info!("{memory} {direction} of {page} by {method}: {ratio}");
                    }
                    rows.push(row);
                }
                bar.inc(1);
            }
        }
    }
    drop(bar);
    let report = Report {
        basis: "measured",
        host: Host::describe(),
        gpu: device.info().to_string(),
        driver: driver.to_string(),
        paths: paths.to_string(),
        layers: options.layers,
        working_set_bytes: options.working_set.0,
        samples: options.samples,
        rows,
    };
    output::print(&report, options.json, describe)?;
    let mut plot = Plot::default();
    for Row { case, speed, .. } in &report.rows {
        let panel = format!("{}: {}", case.tier.to_uppercase(), case.direction);
        let line = format!("{}, {}", case.memory, case.method);
        plot.add(&panel, &line, case.page_bytes, speed.gbps, speed.ceiling_gbps);
    }
    let title = format!("Measured on {}, under {driver}", device.info().name);
    options.plot.iter().try_for_each(|path| plot.write(&title, path))
}

fn compare(
    case: Case,
    arms: [&mut Arm; 2],
    mut model: Option<&mut Workload>,
    options: &Options,
) -> anyhow::Result<Row> {
    // `rates` has the arm's speeds, then the ceiling's. `times` has the model kernel's times during
    // the arm's copies, then on an idle GPU.
    let (mut rates, mut times) = ([const { Vec::new() }; 2], [const { Vec::new() }; 2]);
    for round in 0..WARM_UP_ROUNDS + options.samples as usize {
        for turn in [round % 2, 1 - round % 2] {
            rates[turn].push(arms[turn].gbps()?);
            if let Some(model) = model.as_deref_mut() {
                let time = if turn == 0 { arms[0].time_beside(model)? } else { model.time()? };
                times[turn].push(time.as_secs_f64());
            }
        }
    }
    let [rates, ceilings] = rates.each_ref().map(|all| &all[WARM_UP_ROUNDS..]);
    let compute_slowdown = model
        .map(|_| Estimate::paired_ratio(&times[0][WARM_UP_ROUNDS..], &times[1][WARM_UP_ROUNDS..]));
    let has_target = options.working_set >= TARGET_WORKING_SET && case.direction != "both";
    let target = match (case.memory, case.method, case.page_bytes) {
        _ if !has_target => None,
        ("pinned", "auto", 32_768..) => Some(0.95),
        ("pinned", "auto", 4096..) => Some(0.8),
        ("device", "auto", 1_048_576..) if case.direction == "load" => Some(0.8),
        _ => None,
    };
    let under_dma = has_target && (case.memory, case.method) == ("pinned", "dma");
    let slowdown_verdict =
        compute_slowdown.filter(|_| under_dma).map(|s| s.at_most(SLOWDOWN_TARGET));
    Ok(Row { case, speed: Speed::new(rates, ceilings, target), compute_slowdown, slowdown_verdict })
}

fn describe(report: &Report) -> String {
    let rows = report.rows.iter().map(|row| {
        let Case { tier, memory, direction, page_bytes, method } = row.case;
        let page = ByteSize(page_bytes).to_string();
        let case = [tier, memory, direction, &page, method].map(String::from);
        let slowdown = row.compute_slowdown.map(|slowdown| slowdown.to_string());
        let verdict =
            row.slowdown_verdict.map(|verdict| format!("<= {SLOWDOWN_TARGET}: {verdict}"));
        [&case[..], &row.speed.cells(), &[slowdown, verdict].map(Option::unwrap_or_default)]
            .concat()
    });
    let case = ["TIER", "MEMORY", "DIRECTION", "PAGE", "METHOD"];
    let header = [&case[..], &Speed::HEADER, &["COMPUTE SLOWDOWN (95%)", "TARGET"]].concat();
    let Report { host, gpu, driver, paths, layers, samples, .. } = report;
    format!(
        "Measured on {gpu}, under {driver}, with {host}.\nauto is {paths}.\n\
         {layers} page(s) a block, {} a copy: medians of {samples} pairs.\n\n{}",
        ByteSize(report.working_set_bytes),
        output::table(&header, rows),
    )
}
