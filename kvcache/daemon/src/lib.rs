//! The daemon: it owns the pool and decides, and its clients move the bytes.

mod listener;
mod memory_limit;
mod pool;
mod server;
mod service;
mod session;
mod state;
mod status;

use std::io;
use std::path::PathBuf;

use kvcache_core::ByteSize;

pub use listener::is_listening;
pub use memory_limit::{default_pool_size, free_memory};
pub use server::Daemon;

#[derive(Clone, Debug)]
pub struct Settings {
    pub socket: PathBuf,
    /// The size of the DRAM pool, for all engines and ranks together.
    pub dram: ByteSize,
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
    #[error("the socket {0} is in use: stop the daemon that listens there, or choose another")]
    SocketInUse(PathBuf),
    #[error("{0} exists and is not a socket: choose another path")]
    NotASocket(PathBuf),
    #[error("cannot listen on {0}: {1}")]
    Listen(PathBuf, io::Error),
    #[error("the gRPC server failed: {0}")]
    Serve(Box<dyn std::error::Error + Send + Sync>),
}
