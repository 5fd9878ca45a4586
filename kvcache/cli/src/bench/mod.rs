//! `kvcache bench`: measures the real client against a real daemon, or the user's own server.
//!
//! Each benchmark compares several variants, called arms. The arms take turns within each round, so
//! that a change in the host's load affects all of them alike.

pub mod bandwidth;
pub mod daemon;
mod host;
pub mod lookup;
mod plot;
pub mod ranks;
pub mod serve;
pub mod stalls;
mod stats;

use crate::output::progress;
