//! Runs a daemon as a child process, which ends when this process does.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use kvcache_daemon::Settings;

use crate::{names, output, status};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// How to start `kvcache` again: a binary, or a Python interpreter and a script.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub program: PathBuf,
    pub args: Vec<OsString>,
}

#[derive(Debug)]
pub struct ChildDaemon(Child);

impl ChildDaemon {
    /// Returns once a daemon answers on the socket.
    pub fn start(launcher: &Launcher, settings: &Settings, log: Stdio) -> anyhow::Result<Self> {
        ensure!(settings.takeover.is_none(), "only `kvcache serve` can take over from a daemon");
        let mut command = serve(launcher, log);
        // The URL may contain a password, and every user of the host can read a command line.
        let remote =
            settings.remote.iter().map(|r| (names::variable("remote"), r.address.reveal()));
        let mut daemon = Self::spawn(command.args(flags(settings)).envs(remote))?;
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            // If the child exited because another daemon took the socket first, that one will do.
            let exit = daemon.0.try_wait()?;
            match (status::fetch(&settings.socket), exit) {
                (Ok(_), _) => return Ok(daemon),
                (_, Some(exit)) => bail!("the daemon did not start ({exit})"),
                (Err(error), _) if Instant::now() > deadline => {
                    return Err(error.context("the daemon did not start in time"));
                }
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// Has a new daemon take over from this one, and returns once this one has exited.
    pub fn take_over(&mut self, launcher: &Launcher, socket: &Path) -> anyhow::Result<()> {
        let mut command = serve(launcher, Stdio::null());
        let mut new = Self::spawn(command.args(["--takeover", "--socket"]).arg(socket))?;
        while self.0.try_wait()?.is_none() {
            ensure!(new.0.try_wait()?.is_none(), "the takeover failed");
            std::thread::sleep(POLL_INTERVAL);
        }
        *self = new;
        Ok(())
    }

    fn spawn(command: &mut Command) -> anyhow::Result<Self> {
        let child = command.spawn();
        child.map(Self).with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Sends SIGKILL, to imitate a crash.
    pub fn kill(&mut self) -> std::io::Result<()> {
        self.0.kill().and_then(|()| self.0.wait()).map(drop)
    }
}

fn serve(launcher: &Launcher, log: Stdio) -> Command {
    let mut command = Command::new(&launcher.program);
    // The child must not inherit `KVCACHE_*` settings: its flags have all that apply to it.
    names::variables_set()
        .fold(&mut command, Command::env_remove)
        .args(&launcher.args)
        .args(["serve", "--until-stdin-closes"])
        .stdin(Stdio::piped())
        .stderr(log)
        // In its own process group the daemon misses Ctrl-C, and serves until the engine exits.
        .process_group(0);
    command
}

/// The flags that make `kvcache serve` use `settings`, except the remote store's URL.
fn flags(settings: &Settings) -> Vec<OsString> {
    let path = |flag: &str, path: &PathBuf| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
    let (disk, remote) = (settings.disk.as_ref(), settings.remote.as_ref());
    let paths = [
        Some(path("--socket=", &settings.socket)),
        settings.record_trace.as_ref().map(|file| path("--record-trace=", file)),
        settings.http_token_file.as_ref().map(|file| path("--http-token-file=", file)),
        disk.map(|disk| path("--disk=", &disk.folder)),
    ];
    let texts = [
        Some(format!("--dram={}B", settings.dram.0)),
        Some(format!("--policy={}", settings.policy)),
        settings.hbm.map(|size| format!("--hbm={}B", size.0)),
        settings.http.map(|address| format!("--http={address}")),
        settings.socket_group.as_ref().map(|group| format!("--socket-group={group}")),
        disk.map(|disk| format!("--disk-size={}B", disk.size.0)),
        disk.map(|disk| format!("--disk-io={}", disk.io)),
        remote.and_then(|remote| remote.connections).map(|n| format!("--remote-connections={n}")),
        remote.map(|remote| {
            format!("--remote-timeout={}", humantime::format_duration(remote.timeout))
        }),
        output::logs_json().then(|| "--log-format=json".into()),
    ];
    let nodes = settings.numa_nodes.iter().map(|node| format!("--numa-nodes={node}"));
    let gpus = settings.hbm_gpus.iter().map(|uuid| format!("--hbm-gpus={uuid}"));
    let texts = texts.into_iter().flatten().chain(nodes).chain(gpus).map(OsString::from);
    paths.into_iter().flatten().chain(texts).collect()
}

impl Drop for ChildDaemon {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let deadline = Instant::now() + STOP_TIMEOUT;
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
