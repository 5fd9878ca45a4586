//! The report in words and tables, which the terminal and the HTML page share.

use kvcache_core::ByteSize;
use kvcache_plan::{EngineSize, Point, Setting, Statistic, Verdict};

use super::report::{Flags, Forecast, Report};
use crate::output::percent;

/// If the mean time to first token exceeds this many uncached prefills, requests mostly wait in the
/// queue, which no cache can fix.
const OVERLOAD_FACTOR: f64 = 20.0;

pub enum Section {
    Lines(Vec<String>),
    Table { title: &'static str, header: Vec<&'static str>, rows: Vec<Vec<String>> },
    Command(String),
}

/// The report's sections in order. The recommendation comes last, where a terminal shows it.
pub fn sections(report: &Report) -> Vec<Section> {
    let mut sections = vec![Section::Lines(deployment(report)), capacities(&report.capacities)];
    let Some(forecast) = &report.forecast else {
        let next = "For hit rates and times, add --trace, or --users and --context.".into();
        sections.push(Section::Lines(report.notes.iter().cloned().chain([next]).collect()));
        return sections;
    };
    sections.push(Section::Lines([assumptions(forecast), report.notes.clone()].concat()));
    sections.push(predictions(&forecast.points));
    sections.push(Section::Lines(advice(forecast)));
    sections.push(Section::Command(command(&forecast.flags)));
    sections
}

pub fn engine(size: EngineSize) -> String {
    match size {
        EngineSize::GpuMem(share) => format!("gpu-mem {share}"),
        EngineSize::KvCacheMemoryBytes(bytes) => format!("{} of KV", ByteSize(bytes)),
    }
}

pub fn size(bytes: u64) -> String {
    if bytes == 0 { "-".into() } else { ByteSize(bytes).to_string() }
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..1e-6 => format!("{:.2} ns", seconds * 1e9),
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1e-2 => format!("{:.1} ms", seconds * 1e3),
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..100.0 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.0} s"),
    }
}

fn deployment(Report { model_name, model, gpu, memory, .. }: &Report) -> Vec<String> {
    let device = gpu.as_ref().map_or("CPU", |gpu| &gpu.name).escape_debug();
    let mut lines = vec![
        format!(
            "{} ({}, {:.1} B parameters) on {} x {device}. Every figure is modelled.",
            model_name.escape_debug(),
            model.architecture,
            model.parameters as f64 / 1e9,
            model.tp,
        ),
        format!(
            "KV: {} bytes per token, and {} on each rank.",
            model.kv_bytes_per_token, model.kv_bytes_per_token_per_gpu
        ),
    ];
    lines.extend(memory.total_bytes.map(|total| {
        let [total, weights, overhead] =
            [total, memory.weight_bytes, memory.overhead_bytes].map(ByteSize);
        format!(
            "Each GPU: {total}, less {weights} of weights and {overhead} of overhead ({}).",
            memory.source
        )
    }));
    lines
}

fn capacities(settings: &[Setting]) -> Section {
    let mut rows = Vec::new();
    let mut add = |tier: &str, size: String, tokens: u64| {
        let row = vec![tier.into(), size, tokens.to_string()];
        if row[1] != "-" && !rows.contains(&row) {
            rows.push(row);
        }
    };
    settings.iter().for_each(|s| add("vLLM", engine(s.engine), s.engine_tokens));
    settings.iter().for_each(|s| add("HBM pool", size(s.hbm_bytes), s.hbm_tokens));
    settings.iter().for_each(|s| add("DRAM", size(s.dram_bytes), s.dram_tokens));
    settings.iter().for_each(|s| add("disk", size(s.disk_bytes), s.disk_tokens));
    Section::Table { title: "Capacity", header: vec!["TIER", "SIZE", "TOKENS"], rows }
}

fn assumptions(Forecast { speeds, workload, .. }: &Forecast) -> Vec<String> {
    let (prefill, decode, link) = (speeds.prefill, speeds.decode, speeds.link);
    vec![
        format!(
            "Workload: {} requests, a mean of {} prompt tokens ({} if cold), {} distinct tokens.",
            workload.requests,
            workload.mean_prompt_tokens,
            time(workload.cold_ttft_seconds),
            workload.distinct_tokens,
        ),
        format!(
            "Prefill ({}): {} for each token, and {} for each token that it attends to.",
            prefill.source,
            time(prefill.per_new_token),
            time(prefill.per_pair),
        ),
        format!(
            "Decode ({}): at least {} a step, and {} for each token of context.",
            decode.source,
            time(decode.per_step),
            time(decode.per_context_token),
        ),
        format!("Link ({}): {:.1} GB/s on each rank.", link.source, link.gbps),
    ]
}

fn predictions(points: &[Point]) -> Section {
    let hbm = points.iter().any(|point| point.setting.hbm_bytes > 0);
    let disk = points.iter().any(|point| point.setting.disk_bytes > 0);
    type Cell = fn(&Point) -> String;
    let columns: [(&str, Cell); 14] = [
        ("ENGINE", |p| engine(p.setting.engine)),
        ("HBM", |p| size(p.setting.hbm_bytes)),
        ("DRAM", |p| size(p.setting.dram_bytes)),
        ("DISK", |p| size(p.setting.disk_bytes)),
        ("HITS", |p| percent(p.prediction.hit_rate.total)),
        ("IN VLLM", |p| percent(p.prediction.hit_rate.engine)),
        ("IN HBM", |p| percent(p.prediction.hit_rate.hbm)),
        ("IN DRAM", |p| percent(p.prediction.hit_rate.dram)),
        ("ON DISK", |p| percent(p.prediction.hit_rate.disk)),
        ("MEAN TTFT", |p| time(p.prediction.ttft_seconds.mean)),
        ("P95 TTFT", |p| time(p.prediction.ttft_seconds.p95)),
        ("REQ/S", |p| format!("{:.2}", p.prediction.requests_per_second)),
        ("TOKENS/S", |p| format!("{:.0}", p.prediction.output_tokens_per_second)),
        ("LINK", |p| percent(p.prediction.link_load_use.max(p.prediction.link_store_use))),
    ];
    // A tier that no point uses gets no columns.
    let is_shown =
        |name: &str| (hbm || !name.ends_with("HBM")) && (disk || !name.ends_with("DISK"));
    let shown = || columns.iter().filter(|(name, _)| is_shown(name));
    Section::Table {
        title: "Predictions (modelled)",
        header: shown().map(|&(name, _)| name).collect(),
        rows: points.iter().map(|point| shown().map(|(_, cell)| cell(point)).collect()).collect(),
    }
}

fn advice(Forecast { target, recommendation, workload, .. }: &Forecast) -> Vec<String> {
    let times = |Point { prediction, .. }: &Point| {
        let ttft = prediction.ttft_seconds;
        format!("a mean time to first token of {} and a p95 of {}", time(ttft.mean), time(ttft.p95))
    };
    let wanted = target.map(|target| {
        let statistic = if target.statistic == Statistic::Mean { "mean" } else { "p95" };
        format!("a {statistic} of {}", time(target.seconds))
    });
    let chosen = match (wanted, recommendation.meets_target) {
        (Some(wanted), Some(true)) => format!("The smallest setting that meets {wanted}"),
        (Some(wanted), _) => {
            format!("No setting meets {wanted}. The smallest that comes near the best")
        }
        (None, _) => "The smallest setting that comes near the best".into(),
    };
    let mut lines = vec![match recommendation.verdict {
        Verdict::Offload => {
            format!("At its best, vLLM alone gives {}.", times(&recommendation.without_offload))
        }
        Verdict::OffloadNotNeeded => "Offloading is not needed for this target.".into(),
        Verdict::OffloadWillNotHelp => {
            "Offloading will not help: no size tried is 5% better than vLLM alone.".into()
        }
    }];
    if recommendation.point.prediction.ttft_seconds.mean
        > OVERLOAD_FACTOR * workload.cold_ttft_seconds
    {
        lines.push("Requests mostly wait in the queue: this workload needs more engines.".into());
    }
    lines.push(format!("{chosen} gives {} (modelled):", times(&recommendation.point)));
    lines
}

fn command(Flags { kvcache, vllm }: &Flags) -> String {
    let daemon = kvcache.as_ref().map(|flags| format!("kvcache run {flags} -- "));
    format!("{}vllm serve MODEL {vllm}", daemon.unwrap_or_default())
}
