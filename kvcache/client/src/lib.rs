//! The client side: connects to a daemon, looks up prefixes, and loads and stores pages.
//!
//! No call here blocks its caller for longer than the caller allows, whatever the daemon does.

mod client;
mod error;
mod gpu_pool;
mod job;
mod lane;
mod link;
mod lookup;
mod part;
mod pinner;
mod pool;
mod session;
mod worker;

pub use client::{Client, Identity, Search};
pub use error::Error;
pub use job::{Job, Outcome};
pub use kvcache_transfer::Direction;
pub use lookup::Lookup;
pub use part::Part;
pub use session::{connect_grpc, fetch_status};
pub use worker::Worker;
