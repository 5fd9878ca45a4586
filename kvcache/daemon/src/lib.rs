//! The daemon: it owns the pool and decides, and its clients move the bytes.

mod hbm;
mod listener;
mod memory_limit;
mod metrics;
mod pool;
mod recorder;
mod server;
mod service;
mod session;
mod state;
mod status;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use kvcache_core::{ByteSize, Policy};
use kvcache_transfer::gpu::GpuError;

pub use listener::is_listening;
pub use memory_limit::{check_pool_fits, default_pool_size, free_memory};
pub use server::Daemon;

#[derive(Clone, Debug)]
pub struct Settings {
    pub socket: PathBuf,
    /// The size of the DRAM pool, for all engines and ranks together.
    pub dram: ByteSize,
    /// The nodes that share the DRAM pool. If empty, those of the host's GPUs.
    pub numa_nodes: Vec<u32>,
    /// The size of the HBM pool on each GPU.
    pub hbm: Option<ByteSize>,
    /// The UUIDs of the GPUs that get one. If empty, all do.
    pub hbm_gpus: Vec<String>,
    /// Where to serve metrics.
    pub http: Option<SocketAddr>,
    pub policy: Policy,
    /// A new file in which to record the prompts that are looked up.
    pub record_trace: Option<PathBuf>,
}

impl Settings {
    /// With a DRAM tier alone.
    pub fn new(socket: PathBuf, dram: ByteSize) -> Self {
        let (numa_nodes, hbm, hbm_gpus, http, policy, record_trace) = Default::default();
        Self { socket, dram, numa_nodes, hbm, hbm_gpus, http, policy, record_trace }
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
    #[error("cannot listen on {0}: {1}")]
    Listen(PathBuf, io::Error),
    #[error("cannot serve HTTP on {0}: {1}")]
    Http(SocketAddr, io::Error),
    #[error("cannot record a trace in {0}: {1}")]
    Record(PathBuf, io::Error),
    #[error("the server failed: {0}")]
    Serve(Box<dyn std::error::Error + Send + Sync>),
}
