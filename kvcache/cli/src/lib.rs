//! The `kvcache` command. It is a library so that the Python wheel can run it too.

mod admin;
mod bench;
mod child_daemon;
mod command_line;
mod completions;
mod config;
mod conflicts;
mod doctor;
mod document;
mod duration;
mod endpoint;
mod engine_command;
mod examples;
mod explain;
mod flags;
mod headline;
mod migrate;
mod names;
mod output;
mod plan;
mod procfs;
mod run;
mod serve;
mod sglang_command;
mod status;
mod top;
mod warm;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

pub use child_daemon::Launcher;
pub use duration::parse_duration;

const SETTINGS_NOTE: &str = "\
Each flag can also be set as an environment variable, or as a key in the --config file.
For example, --disk-size overrides KVCACHE_DISK_SIZE, which overrides the key disk_size.";

/// A tiered KV-cache service for vLLM and SGLang
#[derive(Debug, Parser)]
#[command(name = "kvcache", version)]
enum Command {
    /// Run the daemon
    #[command(after_help = SETTINGS_NOTE)]
    Serve(flags::ServeFlags),
    /// Run vLLM or SGLang with kvcache, and start a daemon if none is running
    #[command(after_help = SETTINGS_NOTE)]
    Run(run::Options),
    /// Show what the daemon has cached, and which clients use it
    Status(flags::ClientFlags),
    /// Watch a daemon's tiers, hit rates, speeds and latencies
    Top(top::Options),
    /// Say why recent prompts missed, and what to do about it
    Explain(explain::Options),
    #[command(flatten)]
    Admin(admin::Command),
    /// Have an engine compute a system prompt or documents from text files, and optionally pin them
    #[command(after_help = endpoint::KEY_NOTE)]
    Warm(warm::Options),
    /// Predict hit rates and time to first token, and recommend memory sizes
    Plan(Box<plan::Options>),
    /// Check that this host can run kvcache at full speed, and say how to fix it
    Doctor(doctor::Options),
    /// Measure your own server, or kvcache's speed on this host
    #[command(subcommand)]
    Bench(Benchmark),
    /// Convert LMCache's settings to a kvcache config file and a vLLM flag
    Migrate(migrate::Options),
    /// Print a shell's completion script
    Completions(completions::Options),
    /// Print docs/reference/settings.md
    #[command(hide = true)]
    SettingsPage,
}

#[derive(Debug, Subcommand)]
enum Benchmark {
    /// Time a server's first tokens for new prompts, repeated ones, and ones that it has evicted
    #[command(after_help = endpoint::KEY_NOTE)]
    Serve(bench::serve::Options),
    /// Measure loads and stores of each tier, and find when loading beats computing
    Bandwidth(Box<bench::bandwidth::Options>),
    /// Compare a long prompt's lookup time in a large index and in a small one
    Lookup(bench::lookup::Options),
    /// Time the longest lookup in a large pool, during evictions, admin calls and a takeover
    Stalls(bench::stalls::Options),
    /// Measure the daemon's CPU time and lookups while many ranks store in every step
    Ranks(bench::ranks::Options),
}

/// Runs a command, and returns its exit status. `args` does not include the program's name.
pub fn main(launcher: &Launcher, args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<_> = ["kvcache".into()].into_iter().chain(args).collect();
    let (command, sources) = match command_line::parse(&args) {
        Ok(parsed) => parsed,
        Err(status) => return status,
    };
    execute(launcher, command, &sources).inspect_err(output::fail).unwrap_or(1)
}

fn execute(launcher: &Launcher, command: Command, sources: &config::Sources) -> anyhow::Result<u8> {
    match command {
        Command::Serve(flags) => serve::serve(flags, sources)?,
        Command::Run(options) => return run::run(launcher, options, sources),
        Command::Status(flags) => status::show(&flags)?,
        Command::Top(options) => top::run(&options)?,
        Command::Explain(options) => explain::run(&options)?,
        Command::Admin(command) => admin::run(&command)?,
        Command::Warm(options) => warm::run(&options)?,
        Command::Plan(options) => plan::run(&options)?,
        Command::Doctor(options) => return doctor::run(launcher, &options),
        Command::Bench(Benchmark::Serve(options)) => bench::serve::run(&options)?,
        Command::Bench(Benchmark::Bandwidth(options)) => bench::bandwidth::run(launcher, &options)?,
        Command::Bench(Benchmark::Lookup(options)) => bench::lookup::run(launcher, &options)?,
        Command::Bench(Benchmark::Stalls(options)) => bench::stalls::run(launcher, &options)?,
        Command::Bench(Benchmark::Ranks(options)) => bench::ranks::run(launcher, &options)?,
        Command::Migrate(options) => migrate::run(&options)?,
        Command::Completions(options) => completions::print(&options, Command::command())?,
        Command::SettingsPage => output::line(&config::page::markdown())?,
    }
    Ok(0)
}
