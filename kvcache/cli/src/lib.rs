//! The `kvcache` command. It is a library so that the Python wheel can run it too.

mod admin;
mod bench;
mod child_daemon;
mod command_line;
mod completions;
mod config;
mod conflicts;
mod doctor;
mod engine_command;
mod examples;
mod flags;
mod migrate;
mod names;
mod output;
mod plan;
mod procfs;
mod run;
mod serve;
mod status;
mod top;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

pub use child_daemon::Launcher;

/// A tiered KV-cache service for vLLM
#[derive(Debug, Parser)]
#[command(name = "kvcache", version, after_help = examples::KVCACHE)]
enum Command {
    /// Run the daemon
    #[command(after_help = examples::SERVE)]
    Serve(flags::ServeFlags),
    /// Run vLLM with the kvcache connector, and start a daemon if none is running
    #[command(after_help = examples::RUN)]
    Run(run::Options),
    /// Show what the daemon has cached, and which clients use it
    #[command(after_help = examples::STATUS)]
    Status(flags::ClientFlags),
    /// Watch a daemon's tiers, hit rates, speeds and latencies
    #[command(after_help = examples::TOP)]
    Top(top::Options),
    #[command(flatten)]
    Admin(admin::Command),
    /// Predict hit rates and time to first token, and recommend memory sizes
    #[command(after_help = examples::PLAN)]
    Plan(Box<plan::Options>),
    /// Check that this host can run kvcache at full speed, and say how to fix it
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Options),
    /// Measure kvcache's speed on this host, using a temporary daemon
    #[command(subcommand, after_help = examples::BENCH)]
    Bench(Benchmark),
    /// Convert LMCache's settings to a kvcache config file and a vLLM flag
    #[command(after_help = examples::MIGRATE)]
    Migrate(migrate::Options),
    /// Print a shell's completion script
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Options),
    /// Print docs/settings.md
    #[command(hide = true)]
    SettingsPage,
}

#[derive(Debug, Subcommand)]
enum Benchmark {
    /// Compare loads and stores of scattered pages with the fastest contiguous copy
    #[command(after_help = examples::BANDWIDTH)]
    Bandwidth(bench::bandwidth::Options),
    /// Compare a long prompt's lookup time in a large index and in a small one
    #[command(after_help = examples::LOOKUP)]
    Lookup(bench::lookup::Options),
}

/// Runs a command, and returns its exit status. `args` does not include the program's name.
pub fn main(launcher: &Launcher, args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<_> = ["kvcache".into()].into_iter().chain(args).collect();
    let (command, sources) = match command_line::parse(&args) {
        Ok(parsed) => parsed,
        Err(status) => return status,
    };
    let succeeded = |()| 0;
    let result = match command {
        Command::Serve(options) => serve::serve(options, &sources).map(succeeded),
        Command::Run(options) => run::run(launcher, options, &sources),
        Command::Migrate(options) => migrate::run(&options).map(succeeded),
        Command::Completions(options) => {
            completions::print(&options, Command::command()).map(succeeded)
        }
        Command::SettingsPage => output::line(&config::page::markdown()).map(succeeded),
        Command::Status(options) => status::show(&options).map(succeeded),
        Command::Top(options) => top::run(&options).map(succeeded),
        Command::Admin(command) => admin::run(&command).map(succeeded),
        Command::Plan(options) => plan::run(&options).map(succeeded),
        Command::Doctor(options) => doctor::run(launcher, &options),
        Command::Bench(Benchmark::Bandwidth(options)) => {
            bench::bandwidth::run(launcher, &options).map(succeeded)
        }
        Command::Bench(Benchmark::Lookup(options)) => {
            bench::lookup::run(launcher, &options).map(succeeded)
        }
    };
    result.unwrap_or_else(|error| {
        output::fail(&error);
        1
    })
}
