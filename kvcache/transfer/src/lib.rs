//! Shared memory, page layouts and copy engines.
//!
//! The pool is made of [`Segment`]s of shared memory. A [`Layout`] describes where an engine keeps
//! its KV pages. A [`Plan`] pairs some of those pages with [`Span`]s of the pool and checks all
//! bounds, and a [`CopyEngine`] then moves the bytes.
//!
//! The project's unsafe code lives here. Other processes can write the memory that is copied, so no
//! Rust reference to that memory leaves this crate. A race therefore gives wrong bytes at worst,
//! and the daemon's leases prevent such races.
#![allow(unsafe_code)]

// This comes first, because the other modules use its `call!` macro.
#[macro_use]
mod driver;

#[cfg(target_arch = "x86_64")]
mod avx2;
mod engine;
pub mod gpu;
pub mod heap;
mod host;
mod kernel;
mod layer_order;
mod layout;
mod memory;
pub mod numa;
mod plan;
#[cfg(feature = "python")]
mod python;
mod segment;
pub mod spans;
mod tuner;

pub use engine::CopyEngine;
pub use host::HostEngine;
pub use kernel::Kernel;
pub use layout::{Dim, Layout, LayoutError, TensorView};
pub use memory::{Memory, Span};
pub use plan::{Direction, Plan, PlanError};
#[cfg(feature = "python")]
pub use python::read_tokens;
pub use segment::{PageKind, Segment};
pub use tuner::Tuner;
