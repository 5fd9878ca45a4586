//! The flags of `kvcache plan`.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};
use kvcache_core::{ByteSize, Policy};
use kvcache_plan::{KvDtype, ModelDtype, Statistic};

use super::{replay, values};
use crate::examples;

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Print JSON instead of tables
    #[arg(long)]
    pub json: bool,
    /// Also write a report with the curves
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Deployment")]
    pub deployment: DeploymentFlags,
    #[command(flatten, next_help_heading = "Workload")]
    pub workload: WorkloadFlags,
    #[command(
        flatten,
        next_help_heading = "Sweep (each size may be a list, such as 64GiB,128GiB)"
    )]
    pub sweep: SweepFlags,
    #[command(flatten, next_help_heading = "Calibration")]
    pub calibration: CalibrationFlags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// A trace's hit rate in one pool, beside LRU's and the clairvoyant bound
    #[command(after_help = examples::REPLAY)]
    Replay(replay::Options),
}

#[derive(Debug, Args)]
pub struct DeploymentFlags {
    /// A Hugging Face config.json, its folder, or a hub id
    #[arg(long, required = true)]
    pub model: Option<String>,
    /// MI300X, H100, H200, B200, A100, CPU, or a JSON file
    #[arg(long, required = true)]
    pub gpu: Option<String>,
    /// The tensor-parallel size
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=64))]
    pub tp: u32,
    /// As vLLM's --dtype
    #[arg(long, default_value = "auto")]
    pub dtype: ModelDtype,
    /// As vLLM's --kv-cache-dtype: auto, fp8, bfloat16...
    #[arg(long, alias = "kv-cache-dtype", default_value = "auto", value_name = "DTYPE")]
    pub kv_dtype: KvDtype,
    /// The weights on all GPUs together [default: counted from the config]
    #[arg(long, value_name = "SIZE")]
    pub weights: Option<ByteSize>,
    /// As vLLM's [default: vLLM's for this GPU]
    #[arg(long, value_name = "TOKENS", value_parser = values::tokens)]
    pub max_num_batched_tokens: Option<u64>,
    /// As vLLM's [default: vLLM's for this GPU]
    #[arg(long, value_name = "N", value_parser = values::tokens)]
    pub max_num_seqs: Option<u64>,
    /// The daemon's eviction: learned or lru
    #[arg(long, default_value_t)]
    pub policy: Policy,
}

#[derive(Debug, Args)]
pub struct WorkloadFlags {
    /// Requests in Mooncake's format, as from `kvcache serve --record-trace`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["users", "context"])]
    pub trace: Option<PathBuf>,
    /// Play the trace so many times faster. For one of N replicas, give 1/N
    #[arg(long, default_value = "1", value_name = "FACTOR", value_parser = values::rate, requires = "trace")]
    pub trace_speed: f64,
    /// Instead of a trace: users who each keep asking about one context
    #[arg(long, value_name = "N", value_parser = values::tokens, requires = "context")]
    pub users: Option<u64>,
    /// The tokens in each of their prompts, such as 100k
    #[arg(long, value_name = "TOKENS", value_parser = values::tokens, requires = "users")]
    pub context: Option<u64>,
    /// The share of the context that all users have in common
    #[arg(long, default_value = "0", value_name = "SHARE", value_parser = values::fraction, requires = "users")]
    pub shared_fraction: f64,
    /// The tokens at the end of each prompt that are new
    #[arg(long, default_value = "256", value_name = "TOKENS", value_parser = values::count, requires = "users")]
    pub question_tokens: u64,
    /// Each user's requests, after one that fills the caches
    #[arg(long, default_value = "20", value_name = "N", value_parser = values::tokens, requires = "users")]
    pub turns: u64,
    /// The mean time from an answer to the next question
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = values::seconds, requires = "users")]
    pub think_time: f64,
    /// The length of an answer, where the trace has none
    #[arg(long, default_value = "256", value_name = "TOKENS", value_parser = values::tokens)]
    pub output_tokens: u64,
}

#[derive(Debug, Args)]
pub struct SweepFlags {
    /// vLLM's --gpu-memory-utilization
    #[arg(long, default_value = "0.92,0.85,0.78", value_name = "SHARES", value_delimiter = ',', value_parser = values::fraction)]
    pub gpu_mem: Vec<f64>,
    /// Instead: vLLM's --kv-cache-memory-bytes, as on a CPU
    #[arg(long, value_name = "SIZES", value_delimiter = ',', conflicts_with = "gpu_mem")]
    pub kv_cache_memory: Vec<ByteSize>,
    /// The daemon's HBM pool on each GPU [default: 0]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = values::size)]
    pub hbm: Vec<ByteSize>,
    /// Its DRAM pool. vLLM alone is always tried [default: doubling, up to the workload's size]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = values::size)]
    pub dram: Vec<ByteSize>,
    /// A disk tier below that [default: 0]
    #[arg(long, alias = "disk-size", value_name = "SIZES", value_delimiter = ',', value_parser = values::size)]
    pub disk: Vec<ByteSize>,
    /// The time to first token to meet, such as 2s or 500ms [default: near the best of the sweep]
    #[arg(long, value_name = "TIME", value_parser = values::seconds)]
    pub target_ttft: Option<f64>,
    /// What must meet it: p95 or mean
    #[arg(long, default_value = "p95", value_name = "STAT", value_parser = values::statistic, requires = "target_ttft")]
    pub target_stat: Statistic,
}

#[derive(Debug, Args)]
pub struct CalibrationFlags {
    /// A benchmark's JSON, to fit speeds to. May be repeated [default: the GPU's datasheet]
    #[arg(long = "calibration", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// A vLLM start-up log, for the engine's memory overhead [default: 5 GiB on each GPU]
    #[arg(long, value_name = "FILE")]
    pub vllm_log: Option<PathBuf>,
    /// The disk's read speed
    #[arg(long, default_value = "5", value_name = "GB/S", value_parser = values::rate)]
    pub disk_gbps: f64,
}
