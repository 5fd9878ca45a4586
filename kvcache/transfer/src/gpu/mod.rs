//! Copies between a GPU's memory and the pool, on CUDA and HIP.
//!
//! Drivers are loaded at run time, so one binary serves hosts with either vendor or neither.

#[macro_use]
mod abi;
mod buffer;
mod compiler;
mod crossover;
mod device;
mod dma;
mod driver;
mod engine;
mod hbm;
mod kernels;
mod library;
mod paths;
mod pin;
mod pin_budget;
mod self_check;
mod staging;
mod stream;
#[cfg(test)]
mod vendor_tests;
mod workload;

pub use device::{Device, GpuInfo};
pub use driver::{DRIVER_VARIABLE, Driver, Vendor};
pub use engine::GpuEngine;
pub use hbm::HbmSegment;
pub use paths::{Method, Paths};
pub(crate) use pin::Pin;
pub use pin_budget::{PinBudget, PinCost, PinError};
pub use stream::Fence;
pub use workload::Workload;

/// What to do when a driver refuses to pin memory.
pub const PIN_REMEDY: &str =
    "raise the memlock limit (`ulimit -l`) and, on AMD, set amdgpu's no_system_mem_limit";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GpuError {
    #[error("no GPU driver was found ({0})")]
    NoDriver(String),
    #[error("the {0} driver is installed, but finds no GPU: check that this process may use one")]
    NoDevice(Vendor),
    #[error("there is no GPU {wanted:?}; this process sees {known}")]
    NoSuchGpu { wanted: String, known: String },
    #[error("the GPU driver is too old to have {0}")]
    Missing(&'static str),
    #[error("{call} failed with {name} ({code})")]
    Call { call: &'static str, code: i32, name: String },
    #[error("cannot compile the GPU kernels: {0}")]
    Compile(String),
    #[error("a test pattern came back changed")]
    WrongBytes,
    #[error("{0}")]
    Unusable(String),
}

impl From<std::io::Error> for GpuError {
    fn from(error: std::io::Error) -> Self {
        Self::Unusable(error.to_string())
    }
}
