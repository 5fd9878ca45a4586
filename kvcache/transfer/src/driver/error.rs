//! What can go wrong in using a GPU.

use super::Vendor;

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
