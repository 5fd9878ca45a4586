//! `kvcache serve`.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use kvcache_core::{ByteSize, Policy};
use kvcache_daemon::{Daemon, Settings, default_pool_size};
use tokio::signal::unix::{SignalKind, signal};

use crate::Socket;

/// The flags that `serve` and `run` share.
#[derive(Debug, Args)]
pub struct DaemonFlags {
    #[command(flatten)]
    pub socket: Socket,
    /// The DRAM pool for all engines and ranks together, such as 64GiB [default: a quarter of free
    /// memory]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    pub dram: Option<ByteSize>,
    /// The NUMA nodes that share the DRAM pool [default: those of the host's GPUs]
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    numa_nodes: Vec<u32>,
    /// An HBM pool of this size on each GPU, such as 20GiB [default: none]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    pub hbm: Option<ByteSize>,
    /// The GPUs that get one, as `kvcache doctor` lists them [default: all]
    #[arg(long, value_name = "UUIDS", value_delimiter = ',', requires = "hbm")]
    hbm_gpus: Vec<String>,
    /// Serve Prometheus metrics on this address, such as 127.0.0.1:9400
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
    /// What to evict: learned, which keeps the blocks that tend to come back, or lru [default: learned]
    #[arg(long)]
    pub policy: Option<Policy>,
    /// Record each prompt's time, length and block ids (never tokens), for `kvcache plan --trace`
    #[arg(long, value_name = "FILE")]
    pub record_trace: Option<PathBuf>,
}

impl DaemonFlags {
    pub fn settings(&self) -> Settings {
        Settings {
            socket: self.socket.path(),
            dram: self.dram.unwrap_or_else(default_pool_size),
            numa_nodes: self.numa_nodes.clone(),
            hbm: self.hbm,
            hbm_gpus: self.hbm_gpus.clone(),
            http: self.http,
            policy: self.policy.unwrap_or_default(),
            record_trace: self.record_trace.clone(),
        }
    }
}

#[derive(Debug, Args)]
pub struct Options {
    #[command(flatten)]
    daemon: DaemonFlags,
    /// Ties the daemon to a parent that holds the other end, even one that is killed.
    #[arg(long, hide = true)]
    until_stdin_closes: bool,
}

pub fn serve(options: &Options) -> anyhow::Result<()> {
    // Calls only decide, under one lock. A second thread would add a wake-up to each.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Before the sockets exist, so that no signal leaves them behind.
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let shutdown = async {
            let reason = tokio::select! {
                _ = terminate.recv() => "SIGTERM",
                _ = interrupt.recv() => "SIGINT",
                () = stdin_closed(), if options.until_stdin_closes => "its parent has finished",
            };
            tracing::info!("stopping the daemon: {reason}");
        };
        Ok(Daemon::bind(&options.daemon.settings())?.serve(shutdown).await?)
    })
}

async fn stdin_closed() {
    let (closed, wait) = tokio::sync::oneshot::channel::<()>();
    // Not tokio's stdin, whose pending read would hold up the runtime's shutdown.
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        drop(closed);
    });
    let _ = wait.await;
}
