//! The `kvcache` command. It is a library so that the Python wheel can offer it too.

mod bench;
mod child_daemon;
mod doctor;
mod engine_command;
mod output;
mod plan;
mod procfs;
mod run;
mod serve;
mod status;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use kvcache_proto::socket_path;

pub use child_daemon::Launcher;

/// A tiered KV-cache service for vLLM
#[derive(Debug, Parser)]
#[command(name = "kvcache", version)]
enum Command {
    /// Run the daemon
    Serve(serve::Options),
    /// Run vLLM with the connector, and a daemon too if none is listening
    Run(run::Options),
    /// Show what a daemon holds, and who uses it
    Status(status::Options),
    /// Predict hit rates and times to first token, and choose the gpu-mem fraction and pool sizes
    Plan(Box<plan::Options>),
    /// Check that this host can run kvcache at full speed, and say how to mend it
    Doctor(doctor::Options),
    /// Measure this host, with a daemon of the benchmark's own
    #[command(subcommand)]
    Bench(Benchmark),
}

#[derive(Debug, Subcommand)]
enum Benchmark {
    /// Loads and stores of scattered pages, against the best contiguous copy
    Bandwidth(bench::bandwidth::Options),
    /// A long prompt's lookup in a large index, against a small one
    Lookup(bench::lookup::Options),
}

#[derive(Debug, Args)]
struct Socket {
    /// The daemon's Unix socket [default: $KVCACHE_SOCKET, or /tmp/kvcache-$UID/kvcache.sock]
    #[arg(long = "socket", value_name = "PATH")]
    chosen: Option<PathBuf>,
}

impl Socket {
    fn path(&self) -> PathBuf {
        self.chosen.clone().unwrap_or_else(socket_path::default)
    }
}

/// Runs the command that `args` name, without the program's own name, and returns its exit status.
pub fn main(launcher: &Launcher, args: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(["kvcache".into()].into_iter().chain(args)) {
        Ok(command) => command,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    output::start_log();
    let succeeded = |()| 0;
    let result = match command {
        Command::Serve(options) => serve::serve(&options).map(succeeded),
        Command::Run(options) => run::run(launcher, &options),
        Command::Status(options) => status::show(&options).map(succeeded),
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
        let _ = writeln!(std::io::stderr(), "kvcache: {error:#}");
        1
    })
}
