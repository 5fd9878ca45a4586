//! The daemon: it owns the pool and decides, and its clients move the bytes.
//!
//! `state` and `pool` hold the data. `rpc`, `mover`, `pins`, `resize`, `observe` and `takeover` act
//! on it, and `server` starts them all.

mod daemon;
mod error;
mod mover;
mod observe;
mod pins;
mod pool;
mod resize;
mod rpc;
mod server;
mod settings;
mod sockets;
mod state;
mod systemd;
mod takeover;
mod thread;

pub use daemon::Daemon;
pub use error::Error;
pub use kvcache_tier::{compression, disk, remote};
pub use observe::token::TOKEN_VARIABLE;
pub use pool::memory_limit::{check_pool_fits, default_pool_size, free_memory};
pub use settings::{Settings, Takeover};
pub use sockets::is_listening;
