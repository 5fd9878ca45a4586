//! The flags of `kvcache bench serve`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

use crate::bench::stats::SAMPLES_MIN;
use crate::endpoint;
use crate::plan::values;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Workload {
    /// Conversations that gain a turn with each request
    Chat,
    /// Different questions about the same documents
    Documents,
    /// Contexts that gain a long tool result with each request
    Agent,
}

#[derive(Debug, Args)]
pub struct Options {
    /// An OpenAI-compatible server, with or without /v1. Give a second one to compare the two
    #[arg(long, required = true)]
    pub url: Vec<String>,
    /// The kind of traffic to send
    #[arg(long, value_name = "KIND", default_value = "chat")]
    pub workload: Workload,
    /// Send the prompts of a trace instead, in the format of `kvcache serve --record-trace`
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    pub trace: Option<PathBuf>,
    /// How many of the trace's first requests to send
    #[arg(long, value_name = "N", default_value_t = 100, requires = "trace")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000))]
    pub requests: u32,
    /// The tokens in a prompt, such as 32k. A trace's prompts are cut to this length
    /// [default: 8192, or 32768 for a trace, and at most 3/4 of the model's context]
    #[arg(long, value_name = "N", value_parser = values::tokens)]
    pub tokens: Option<u64>,
    /// How many different prompts to time in each phase
    #[arg(long, value_name = "N", default_value_t = 12)]
    #[arg(value_parser = value_parser!(u32).range(SAMPLES_MIN..=1000))]
    pub samples: u32,
    /// The tokens that the engine's own cache holds, such as 400k. 0 leaves out the overflowed
    /// phase [default: as vLLM or SGLang reports it]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub cache_tokens: Option<u64>,
    #[command(flatten)]
    pub endpoint: endpoint::Flags,
    /// Draw the times in an SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}
