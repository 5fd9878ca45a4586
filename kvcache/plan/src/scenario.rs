//! The inputs of a simulation: what a whole sweep shares, and the sizes that vary across it.

use kvcache_core::Policy;
use serde::Serialize;

use crate::{EngineSize, Gpu, Model, Speeds, Workload};

/// vLLM's `--max-num-batched-tokens`, `--max-num-seqs` and `--block-size`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Scheduling {
    pub step_tokens: u64,
    pub sequences: u64,
    pub page_tokens: u64,
}

impl Scheduling {
    /// The defaults of `vllm serve` in 0.32.
    pub fn default_on(gpu: Option<&Gpu>, tp: u32) -> Self {
        let (step_tokens, sequences, page_tokens) = match gpu {
            None => (2048 * u64::from(tp), 128 * u64::from(tp), 128),
            Some(gpu) if gpu.memory_bytes >= 160 << 30 => (16_384, 1024, 16),
            Some(gpu) if gpu.memory_bytes >= 70 << 30 && gpu.name != "A100" => (8192, 1024, 16),
            Some(_) => (2048, 256, 16),
        };
        Self { step_tokens, sequences, page_tokens }
    }
}

/// The inputs that stay the same across a sweep.
#[derive(Debug)]
pub struct Scenario {
    pub model: Model,
    pub speeds: Speeds,
    pub scheduling: Scheduling,
    pub policy: Policy,
    pub workload: Workload,
}

/// One choice of sizes, and what each tier then holds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Setting {
    #[serde(flatten)]
    pub engine: EngineSize,
    /// The HBM pool on each GPU.
    pub hbm_bytes: u64,
    /// Zero means vLLM alone, without offloading.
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
