//! The daemon: it owns the pool and decides, and its clients move the bytes.

mod admin;
mod figures;
mod group;
mod hbm;
mod http;
mod journal;
mod listener;
mod memory_limit;
mod metrics;
mod page;
mod pool;
mod recorder;
mod resize;
mod server;
mod service;
mod session;
mod state;
mod status;
mod systemd;
mod takeover;
mod tiers;
mod token;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use kvcache_core::{ByteSize, Policy};
use kvcache_transfer::gpu::GpuError;

pub use kvcache_storage::{disk, remote};
pub use listener::is_listening;
pub use memory_limit::{check_pool_fits, default_pool_size, free_memory};
pub use server::Daemon;
pub use token::TOKEN_VARIABLE;

#[derive(Clone, Debug)]
pub struct Settings {
    pub socket: PathBuf,
    /// The name or number of a group that may use the sockets too.
    pub socket_group: Option<String>,
    /// The size of the DRAM pool, for all engines and ranks together.
    pub dram: ByteSize,
    /// The nodes that share the DRAM pool. If empty, those of the host's GPUs.
    pub numa_nodes: Vec<u32>,
    /// The size of the HBM pool on each GPU.
    pub hbm: Option<ByteSize>,
    /// The UUIDs of the GPUs that get one. If empty, all do.
    pub hbm_gpus: Vec<String>,
    /// Where to serve metrics, health and readiness.
    pub http: Option<SocketAddr>,
    /// Holds the token for all but the last two. Without it, [`TOKEN_VARIABLE`] may.
    pub http_token_file: Option<PathBuf>,
    pub policy: Policy,
    /// A new file in which to record the prompts that are looked up.
    pub record_trace: Option<PathBuf>,
    pub disk: Option<disk::Settings>,
    pub remote: Option<remote::Settings>,
    /// Takes the pools, clients and sockets of the daemon on `socket`, if there is one. Its HTTP
    /// listener and lower tiers stay too, unless others are set here.
    pub takeover: Option<Takeover>,
}

/// What changes in a takeover. These stand in for the settings of the same name.
#[derive(Clone, Copy, Debug, Default)]
pub struct Takeover {
    pub dram: Option<ByteSize>,
    pub policy: Option<Policy>,
}

impl Settings {
    /// With a DRAM tier alone.
    pub fn new(socket: PathBuf, dram: ByteSize) -> Self {
        let (numa_nodes, hbm, hbm_gpus, http, policy, record_trace) = Default::default();
        let (socket_group, http_token_file, disk, remote, takeover) = Default::default();
        Self {
            socket,
            socket_group,
            http_token_file,
            dram,
            numa_nodes,
            hbm,
            hbm_gpus,
            http,
            policy,
            record_trace,
            disk,
            remote,
            takeover,
        }
    }

    /// A daemon that takes over may have another working directory.
    fn absolute_disk(&self) -> Option<disk::Settings> {
        let mut disk = self.disk.clone()?;
        disk.folder = std::path::absolute(&disk.folder).unwrap_or(disk.folder);
        Some(disk)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a DRAM pool of {0} is too small: the least is {min}", min = pool::POOL_MIN)]
    PoolTooSmall(ByteSize),
    #[error(
        "a DRAM pool of {pool} plus {overhead} for the daemon exceeds {what} of {limit}: \
         lower --dram",
        overhead = memory_limit::OVERHEAD
    )]
    PoolTooLarge { pool: ByteSize, what: &'static str, limit: ByteSize },
    #[error("cannot allocate the DRAM pool: {0}")]
    Allocate(io::Error),
    #[error("there is no NUMA node {node} with memory: this host has {known:?}")]
    NoSuchNode { node: u32, known: Vec<u32> },
    #[error("cannot allocate an HBM pool of {0}: {1}")]
    Hbm(ByteSize, GpuError),
    #[error("the socket {0} is in use: stop the daemon that listens there, or choose another")]
    SocketInUse(PathBuf),
    #[error("{0} exists and is not a socket: choose another path")]
    NotASocket(PathBuf),
    #[error("there is no group {0:?}: give --socket-group a name or a number")]
    NoSuchGroup(String),
    #[error("cannot listen on {0}: {1}")]
    Listen(PathBuf, io::Error),
    #[error("cannot serve HTTP on {0}: {1}")]
    Http(SocketAddr, io::Error),
    #[error("cannot use the token in {0}: {1}")]
    Token(String, io::Error),
    #[error("cannot record a trace in {0}: {1}")]
    Record(PathBuf, io::Error),
    #[error(transparent)]
    Disk(#[from] disk::OpenError),
    #[error(transparent)]
    Remote(#[from] remote::AddressError),
    #[error("cannot take over, and the running daemon carries on: {0}")]
    Takeover(String),
    #[error("pins hold {0}, and may take only half of the pool: end some of them first")]
    Pinned(ByteSize),
    #[error("the server failed: {0}")]
    Serve(Box<dyn std::error::Error + Send + Sync>),
}
