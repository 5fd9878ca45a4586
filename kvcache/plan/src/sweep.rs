//! The settings to try, and a prediction for each.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{bail, ensure};
use kvcache_core::ByteSize;
use serde::Serialize;

use crate::{EngineMemory, EngineSize, Model, Prediction, Scenario, Scheduling, Workload};

const SETTINGS_MAX: usize = 4096;
/// For a model whose bytes per token depend on the context, if neither it nor a workload has one.
const ASSUMED_CONTEXT: u64 = 32_768;
const LADDER_RUNGS: u32 = 7;
const LADDER_TOP: u64 = 2 << 40;

/// One choice of sizes, and what each tier then holds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Setting {
    #[serde(flatten)]
    pub engine: EngineSize,
    /// On each GPU.
    pub hbm_bytes: u64,
    /// Zero for vLLM alone.
    pub dram_bytes: u64,
    pub disk_bytes: u64,
    #[serde(rename = "engine_capacity_tokens")]
    pub engine_tokens: u64,
    #[serde(rename = "hbm_capacity_tokens")]
    pub hbm_tokens: u64,
    #[serde(rename = "dram_capacity_tokens")]
    pub dram_tokens: u64,
    #[serde(rename = "disk_capacity_tokens")]
    pub disk_tokens: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    #[serde(flatten)]
    pub setting: Setting,
    #[serde(flatten)]
    pub prediction: Prediction,
}

#[derive(Clone, Debug, Default)]
pub struct Grid {
    pub engines: Vec<EngineSize>,
    pub hbm: Vec<ByteSize>,
    /// If empty, sizes that double from about vLLM's own cache to all that the workload has.
    pub dram: Vec<ByteSize>,
    pub disk: Vec<ByteSize>,
}

impl Grid {
    /// Each combination that fits, with vLLM alone first for each engine, and why others do not.
    pub fn settings(
        &self,
        model: &Model,
        memory: &EngineMemory,
        scheduling: Scheduling,
        workload: Option<&Workload>,
    ) -> anyhow::Result<(Vec<Setting>, Vec<String>)> {
        let lists = [&self.hbm, &self.dram, &self.disk].map(|sizes| sizes.len().max(1));
        let count = lists.into_iter().fold(self.engines.len(), usize::saturating_mul);
        ensure!(count <= SETTINGS_MAX, "a sweep may have {SETTINGS_MAX} settings, not {count}");
        let context = workload.map(Workload::mean_prompt_tokens).or(model.context_tokens_max);
        let context = context.unwrap_or(ASSUMED_CONTEXT);
        let engine_per_token = model.request_bytes_per_gpu(context) / context as f64;
        let stored_per_token = model.stored_bytes_per_token(scheduling.step_tokens);
        let hbm_per_token = (model.kv_bytes_per_token_per_gpu as f64).max(engine_per_token);
        let longest = workload.map_or(1, Workload::longest_request_tokens);
        let page = scheduling.page_tokens;

        let mut faults = Vec::new();
        let mut engines = Vec::new();
        for &engine in &self.engines {
            let bytes = memory.kv_bytes(engine, ByteSize(0));
            let tokens = bytes.map(|bytes| {
                let tokens = (bytes as f64 / engine_per_token) as u64 / page * page;
                // A hybrid's longest request takes fewer bytes a token than its mean one.
                let needed = longest.next_multiple_of(page) + page;
                let fits = model.request_bytes_per_gpu(needed) <= bytes as f64;
                if fits { tokens.max(needed) } else { tokens }
            });
            match tokens {
                // vLLM keeps one page for itself.
                Ok(tokens) if tokens >= longest + page => engines.push((engine, tokens - page)),
                Ok(tokens) => faults.push(format!(
                    "the longest request does not fit: it has {longest} tokens, and {} holds {}",
                    engine.flag(),
                    tokens.saturating_sub(page)
                )),
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        let Some(least) = engines.iter().map(|&(_, tokens)| tokens).min() else {
            bail!("{}", faults.swap_remove(0));
        };
        let mut dram = self.dram.clone();
        if dram.is_empty() {
            let most = workload.map_or(least.saturating_mul(8), Workload::distinct_tokens);
            dram = ladder(least as f64 * stored_per_token, most as f64 * stored_per_token);
        }

        let mut settings = Vec::new();
        for (engine, engine_tokens) in engines {
            let setting = |hbm_bytes: u64, dram_bytes: u64, disk_bytes: u64| Setting {
                engine,
                hbm_bytes,
                dram_bytes,
                disk_bytes,
                engine_tokens,
                hbm_tokens: (hbm_bytes as f64 / hbm_per_token) as u64,
                dram_tokens: (dram_bytes as f64 / stored_per_token) as u64,
                disk_tokens: (disk_bytes as f64 / stored_per_token) as u64,
            };
            settings.push(setting(0, 0, 0));
            for hbm in sorted_or_zero(&self.hbm) {
                if let Err(fault) = memory.kv_bytes(engine, ByteSize(hbm)) {
                    faults.push(fault.to_string());
                    continue;
                }
                for disk in sorted_or_zero(&self.disk) {
                    let pools = sorted_or_zero(&dram).into_iter().filter(|&dram| dram > 0);
                    settings.extend(pools.map(|dram| setting(hbm, dram, disk)));
                }
            }
        }
        Ok((settings, faults))
    }
}

fn sorted_or_zero(sizes: &[ByteSize]) -> Vec<u64> {
    let mut bytes: Vec<_> = sizes.iter().map(|size| size.0).collect();
    bytes.sort_unstable();
    bytes.dedup();
    bytes.resize(bytes.len().max(1), 0);
    bytes
}

fn ladder(from_bytes: f64, to_bytes: f64) -> Vec<ByteSize> {
    let rung = |bytes: f64| (bytes as u64).clamp(1 << 20, LADDER_TOP).next_power_of_two().ilog2();
    let (first, last) = (rung(from_bytes), rung(to_bytes).max(rung(from_bytes)));
    let stride = (last - first).div_ceil(LADDER_RUNGS - 1).max(1);
    (first..last).step_by(stride as usize).chain([last]).map(|power| ByteSize(1 << power)).collect()
}

/// On every core. `progress` is called after each setting.
pub fn sweep(scenario: &Scenario, settings: &[Setting], progress: impl Fn() + Sync) -> Vec<Point> {
    const THREADS_MAX: usize = 16;
    let next = AtomicUsize::new(0);
    let predictions: Vec<_> = settings.iter().map(|_| std::sync::OnceLock::new()).collect();
    let work = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && let Some(setting) = settings.get(index)
        {
            predictions[index].get_or_init(|| scenario.predict(setting));
            progress();
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let points = settings.iter().zip(predictions);
    points
        .filter_map(|(&setting, done)| Some(Point { setting, prediction: done.into_inner()? }))
        .collect()
}
