//! A discrete-event model of one vLLM engine beside the daemon.

mod arrivals;
mod engine;
mod offload;
mod pages;
mod tally;

use kvcache_core::Policy;
use serde::Serialize;

pub use self::tally::{HitRates, Prediction, Ttft};
use crate::{Gpu, Model, Setting, Speeds, Workload};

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

/// All that stays the same across a sweep.
#[derive(Debug)]
pub struct Scenario {
    pub model: Model,
    pub speeds: Speeds,
    pub scheduling: Scheduling,
    pub policy: Policy,
    pub workload: Workload,
}

impl Scenario {
    /// The workload's longest request must fit the setting's engine.
    pub(crate) fn predict(&self, setting: &Setting) -> Prediction {
        engine::Engine::new(self, setting).run()
    }
}
