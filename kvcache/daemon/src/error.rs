//! Why the daemon cannot start, serve or resize.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use kvcache_core::ByteSize;
use kvcache_transfer::gpu::GpuError;

use crate::settings::{OVERHEAD, POOL_MIN};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a DRAM pool of {0} is too small: the least is {POOL_MIN}")]
    PoolTooSmall(ByteSize),
    #[error(
        "a DRAM pool of {pool} plus {OVERHEAD} for the daemon exceeds {what} of {limit}: \
         lower --dram"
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
    Tier(#[from] kvcache_tier::Error),
    #[error("cannot take over, and the running daemon carries on: {0}")]
    Takeover(String),
    #[error("pins hold {0}, and may take only half of the pool: end some of them first")]
    Pinned(ByteSize),
    #[error("the server failed: {0}")]
    Serve(Box<dyn std::error::Error + Send + Sync>),
}
