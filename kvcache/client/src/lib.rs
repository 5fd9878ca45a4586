//! The client side: connects to a daemon, looks up prefixes, and loads and stores pages.
//!
//! No call here blocks its caller for longer than the caller allows, whatever the daemon does.

mod client;
mod error;
mod gpu_pool;
mod job;
mod outcomes;
mod part;
mod pending;
mod pinner;
mod pool;
mod queue;
mod reconnect;
mod session;
mod task;
mod timeouts;
mod worker;

pub use client::{Client, Hit, Search};
pub use error::Error;
pub use job::{Job, Outcome};
pub use kvcache_transfer::Direction;
pub use part::Part;
pub use pending::Pending;
pub use session::{Identity, connect_grpc, fetch_status};
pub use worker::Worker;
