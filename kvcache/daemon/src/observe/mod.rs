//! What the daemon tells operators and routers about itself.

pub mod changes;
pub mod http;
mod metrics;
mod page;
pub mod status;
pub mod token;
