//! `kvcache run`: starts the engine with the connector, and a daemon if none is running.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, anyhow, bail};
use clap::Args;
use kvcache_daemon::remote::PASSWORD_VARIABLE;
use kvcache_daemon::{Settings, TOKEN_VARIABLE, default_pool_size, is_listening};
use kvcache_proto::{socket_path, user_path};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

use crate::child_daemon::{ChildDaemon, Launcher};
use crate::config::Sources;
use crate::engine_command::EngineArgs;
use crate::flags::DaemonFlags;
use crate::sglang_command::{self, SglangArgs};
use crate::{conflicts, names, procfs};

/// The settings that need no "has no effect" warning when a daemon is already running.
const OWN_SETTINGS: [&str; 4] = ["config", "socket", "log-format", "takeover"];

#[derive(Debug, Args)]
pub struct Options {
    #[command(flatten)]
    daemon: DaemonFlags,
    /// The engine's command line, such as `vllm serve MODEL` or `sglang serve MODEL`
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Returns the engine's exit status.
pub fn run(launcher: &Launcher, mut options: Options, sources: &Sources) -> anyhow::Result<u8> {
    let socket_flag = options.daemon.socket.chosen.clone();
    sources.apply(&mut options.daemon)?;
    let (program, args) = options.command.split_first().context("no command was given")?;
    let socket_for =
        |named, flag| choose_socket(socket_flag, options.daemon.socket.path(), named, flag);
    let (socket, args, environment) = if sglang_command::is_sglang(&options.command) {
        let args = SglangArgs::parse(args)?;
        let socket = socket_for(args.socket(), sglang_command::CONFIG_FLAG)?;
        (socket.clone(), args.with_linker(&socket), None)
    } else {
        let args = EngineArgs::parse(args)?;
        let socket = socket_for(args.socket(), "--kv-transfer-config")?;
        for conflict in conflicts::find(&args, has_only_amd_gpus()) {
            tracing::warn!("{}: {}", conflict.detail, conflict.remedy);
        }
        let environment = cpu_cache_size(&args);
        (socket.clone(), args.with_connector(&socket), environment)
    };
    let _daemon = if is_listening(&socket) {
        tracing::info!("using the daemon that listens on {}", socket.display());
        for unused in sources.settings.iter().filter(|s| !OWN_SETTINGS.contains(&&*s.name)) {
            tracing::warn!("{} has no effect: that daemon is running already", unused.origin);
        }
        None
    } else {
        let settings = Settings { socket: socket.clone(), ..options.daemon.settings() };
        Some(ChildDaemon::start(launcher, &settings, Stdio::inherit())?)
    };

    let signals = SignalsInfo::new([SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    // Under `nohup` SIGHUP is ignored. Handling it would undo that, for the engine too.
    if !is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    let engine = spawn(launcher, program, |command| {
        let command = command.args(&args).envs(environment.clone());
        [TOKEN_VARIABLE, PASSWORD_VARIABLE, &names::variable("remote")]
            .into_iter()
            .fold(command, Command::env_remove)
    })
    .with_context(|| format!("cannot run {program:?}"))?;
    supervise(engine, signals)
}

/// `named` is the socket in the engine's own `engine_flag`, if that has one.
///
/// The result is absolute, since the engine's workers may have another working directory.
fn choose_socket(
    flag: Option<PathBuf>,
    default: PathBuf,
    named: Option<PathBuf>,
    engine_flag: &str,
) -> anyhow::Result<PathBuf> {
    let socket = user_path::expand(named.unwrap_or(default))
        .map_err(|cause| anyhow!("cannot use the socket: {cause}"))?;
    socket_path::validate(&socket)?;
    let socket = path::absolute(socket)?;
    match &flag {
        Some(flag) if path::absolute(flag)? != socket => {
            bail!("--socket is {flag:?}, but {engine_flag} has {socket:?}: give only one")
        }
        _ => Ok(socket),
    }
}

/// Looks only at device files, since loading a GPU driver would delay the engine's start.
fn has_only_amd_gpus() -> bool {
    Path::new("/dev/kfd").exists() && !Path::new("/dev/nvidiactl").exists()
}

/// A variable that limits the KV cache of vLLM's CPU backend, unless the user has set a limit.
/// By default that backend wants 92% of the host's memory, and so refuses to start beside a pool.
/// No other backend reads the variable.
fn cpu_cache_size(args: &EngineArgs) -> Option<(&'static str, String)> {
    const VARIABLE: &str = "VLLM_CPU_KVCACHE_SPACE";
    if args.may_size_own_cache() || std::env::var_os(VARIABLE).is_some() {
        return None;
    }
    let gib = (default_pool_size().0 >> 30).max(1);
    tracing::info!("setting {VARIABLE}={gib}, so that vLLM on a CPU leaves room for the pool");
    Some((VARIABLE, gib.to_string()))
}

/// Looks for `program` on PATH, and then beside `kvcache`, whose virtual environment may not be
/// active.
fn spawn(
    launcher: &Launcher,
    program: &OsStr,
    configure: impl Fn(&mut Command) -> &mut Command,
) -> io::Result<Child> {
    match configure(&mut Command::new(program)).spawn() {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound
                && Path::new(program).file_name() == Some(program) =>
        {
            configure(&mut Command::new(launcher.program.with_file_name(program))).spawn()
        }
        result => result,
    }
}

fn is_ignored(signal: i32) -> bool {
    let mask = procfs::field("/proc/self/status", "SigIgn");
    let mask = mask.and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Forwards signals to the engine until it exits, and returns its status as a shell would.
fn supervise(mut engine: Child, mut signals: SignalsInfo<WithOrigin>) -> anyhow::Result<u8> {
    loop {
        if let Some(exit) = engine.try_wait()? {
            return Ok(exit.code().or(exit.signal().map(|number| 128 + number)).unwrap_or(1) as u8);
        }
        for origin in signals.wait() {
            // The terminal sends Ctrl-C to the engine too, and a second would abort its shutdown.
            let from_keyboard = origin.cause == Cause::Kernel && origin.signal != SIGHUP;
            if origin.signal != SIGCHLD
                && !from_keyboard
                && let Some(signal) = Signal::from_named_raw(origin.signal)
            {
                let _ = kill_process(Pid::from_child(&engine), signal);
            }
        }
    }
}
