//! A daemon in a process of its own, which lasts no longer than this one.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use kvcache_daemon::Settings;

use crate::status;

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
        let path_flag =
            |flag: &str, path: &PathBuf| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
        let child = Command::new(&launcher.program)
            .args(&launcher.args)
            .args(["serve", "--until-stdin-closes", "--dram", &format!("{}B", settings.dram.0)])
            .arg(path_flag("--socket=", &settings.socket))
            .arg(format!("--policy={}", settings.policy))
            .args(settings.record_trace.iter().map(|path| path_flag("--record-trace=", path)))
            .args(settings.numa_nodes.iter().map(|node| format!("--numa-nodes={node}")))
            .args(settings.hbm.map(|size| format!("--hbm={}B", size.0)))
            .args(settings.hbm_gpus.iter().map(|uuid| format!("--hbm-gpus={uuid}")))
            .args(settings.http.map(|address| format!("--http={address}")))
            .stdin(Stdio::piped())
            .stderr(log)
            // Out of reach of the terminal's Ctrl-C, so that it outlasts the engine's shutdown.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", launcher.program.display()))?;
        let mut daemon = Self(child);
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            // A child that lost a race for the socket has left a daemon that serves as well.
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

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// With SIGKILL, as a crash would.
    pub fn kill(&mut self) -> std::io::Result<()> {
        self.0.kill().and_then(|()| self.0.wait()).map(drop)
    }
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
