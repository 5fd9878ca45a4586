//! Shared memory, page layouts and copy engines.
//!
//! This is the home of the project's unsafe code. Other processes write the memory that it copies,
//! so no Rust reference to that memory leaves this crate: a race gives wrong bytes at worst, and
//! leases rule the race out.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod by_layer;
pub mod gpu;
pub mod heap;
mod host;
mod kernel;
mod layout;
mod memory;
pub mod numa;
mod plan;
#[cfg(feature = "python")]
mod python;
mod segment;
pub mod spans;
mod tuner;

pub use host::HostEngine;
pub use kernel::Kernel;
pub use layout::{Dim, Layout, LayoutError, TensorView};
pub use memory::{Memory, Span};
pub use plan::{Direction, Plan, PlanError};
#[cfg(feature = "python")]
pub use python::read_tokens;
pub use segment::{PageKind, Segment};
pub use tuner::Tuner;

/// Moves a plan's bytes: [`HostEngine`] for pages in host memory, [`gpu::GpuEngine`] for a GPU's.
pub trait CopyEngine: Send {
    /// Starts once `after` is reached. When it returns, even with an error, nothing touches the
    /// plan's memory.
    fn run(&mut self, plan: Plan, after: Option<&gpu::Fence>) -> Result<(), gpu::GpuError>;
}
