//! Records which ways of copying work on a GPU, and which to use for each length of run.

use std::fmt;

use super::dma::Route;
use crate::driver::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// DMA, with one driver call for each run. Every driver supports this.
    Plain,
    /// DMA, in batches where the driver can.
    Dma,
    /// The gather and scatter kernel.
    Kernel,
    /// DMA or the kernel for each run, whichever was measured to be faster at that length on this
    /// GPU.
    Auto,
}

#[derive(Clone, Debug)]
pub struct Paths {
    pub(super) device: Device,
    pub(super) pin: bool,
    pub(super) batch: bool,
    /// Whether unpinned memory is copied through pinned staging buffers.
    pub(super) staging: bool,
    /// For each route, the length below which a run is copied by the kernel instead of by DMA.
    pub(super) kernel_below: [usize; 3],
    pub(super) kernel_works: bool,
    pub(super) hbm: bool,
    pub(super) faults: Vec<String>,
}

impl Paths {
    /// A copy of these paths that uses `method` for every run, or `None` if that method did not
    /// pass its check.
    pub fn only(&self, method: Method) -> Option<Self> {
        let paths = self.clone();
        match method {
            Method::Plain => Some(Self { batch: false, kernel_below: [0; 3], ..paths }),
            Method::Dma => Some(Self { kernel_below: [0; 3], ..paths }),
            Method::Kernel if !self.kernel_works => None,
            Method::Kernel => Some(Self { kernel_below: [usize::MAX; 3], ..paths }),
            Method::Auto => Some(paths),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn may_pin(&self) -> bool {
        self.pin
    }

    pub fn may_use_hbm(&self) -> bool {
        self.hbm
    }

    /// What the check switched off, and why.
    pub fn faults(&self) -> &[String] {
        &self.faults
    }
}

impl fmt::Display for Paths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.batch { "batched DMA" } else { "DMA, a call for each run" })?;
        for route in Route::ALL {
            let name = ["loads", "stores", "the HBM tier"][route as usize];
            match self.kernel_below[route as usize] {
                0 => {}
                usize::MAX => write!(f, "; the kernel for {name}")?,
                bytes => write!(f, "; the kernel for {name} under {} KiB a run", bytes >> 10)?,
            }
        }
        Ok(())
    }
}
