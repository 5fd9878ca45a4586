//! Copies between a GPU's memory and the pool, on CUDA and HIP.
//!
//! A GPU can move bytes in several ways: by DMA, one call for each run or in batches; by our gather
//! and scatter kernel; or through staging buffers, if the pool is not pinned. [`Paths::check`]
//! finds which of them work on a GPU and which is fastest, and a [`GpuEngine`] then copies by
//! those.

mod crossover;
mod dma;
mod engine;
mod hbm;
mod kernels;
mod memory;
mod paths;
mod pin_budget;
mod scratch;
mod self_check;
mod staging;
#[cfg(test)]
mod vendor_tests;
mod workload;

pub use engine::GpuEngine;
pub use hbm::HbmSegment;
pub use paths::{Method, Paths};
pub use pin_budget::{PinBudget, PinCost, PinError};
pub use self_check::PIN_REMEDY;
pub use workload::Workload;

pub use crate::driver::{DRIVER_VARIABLE, Device, Driver, Fence, GpuError, GpuInfo, Vendor};
