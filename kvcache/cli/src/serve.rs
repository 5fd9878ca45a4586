//! `kvcache serve`.

mod log;

use std::io;

use kvcache_daemon::{Daemon, Settings, Takeover};
use signal_hook::consts::SIGXFSZ;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Sources;
use crate::flags::{DaemonFlags, ServeFlags};

pub fn serve(mut options: ServeFlags, sources: &Sources) -> anyhow::Result<()> {
    sources.apply(&mut options)?;
    // One thread is fastest: calls copy no data and share one lock, so a second thread would only
    // add a wake-up to each call.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    // The handlers are installed before the sockets exist, so that no signal leaves them behind.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // With a handler, a write past RLIMIT_FSIZE fails instead of ending the process.
    let _file_too_large = signal(SignalKind::from_raw(SIGXFSZ))?;
    let shutdown = async {
        let reason = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
            () = stdin_closed(), if options.until_stdin_closes => "its parent has finished",
        };
        tracing::info!("stopping the daemon: {reason}");
    };
    let DaemonFlags { dram, policy, compression, .. } = options.daemon;
    let takeover = options.takeover.then_some(Takeover { dram, policy, compression });
    let daemon = Daemon::bind(&Settings { takeover, ..options.daemon.settings() })?;
    Ok(log::queued(|| runtime.block_on(daemon.serve(shutdown)))?)
}

async fn stdin_closed() {
    let (closed, wait) = tokio::sync::oneshot::channel::<()>();
    // A pending read of tokio's stdin would block the runtime's shutdown, so a plain thread reads.
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        drop(closed);
    });
    let _ = wait.await;
}
