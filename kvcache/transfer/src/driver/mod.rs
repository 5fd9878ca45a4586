//! Bindings to CUDA's and HIP's drivers. They know nothing of the pool, or of a model's pages.
//!
//! Drivers are loaded at run time, so one binary serves hosts with either vendor or neither.

// This comes first, because the other modules use its `call!` macro.
#[macro_use]
mod loader;

pub mod abi;
pub mod compiler;
mod device;
mod error;
pub mod library;
mod pin;
mod stream;

pub use abi::Vendor;
pub use device::{Device, GpuInfo, Kernels};
pub use error::GpuError;
pub use loader::{DRIVER_VARIABLE, Driver};
pub use pin::Pin;
pub use stream::{Fence, Stream};
