//! `kvcache bench`: the real client against a real daemon, in alternated arms.

pub mod bandwidth;
mod host;
pub mod lookup;
mod plot;
pub mod rig;
mod stats;

use crate::output::progress;
