//! The ways in which one GPU's bytes will be moved.

use std::fmt;
use std::os::fd::AsFd;

use super::dma::Route;
use super::{Device, GpuError, HbmSegment, PIN_REMEDY, crossover, dma, self_check};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// DMA, with a call for each run. Every driver has it.
    Plain,
    /// DMA, in batches where the driver can.
    Dma,
    /// The gather and scatter kernel.
    Kernel,
    /// For each run, whichever was faster at its size on this GPU.
    Auto,
}

#[derive(Clone, Debug)]
pub struct Paths {
    pub(super) device: Device,
    pub(super) pin: bool,
    pub(super) batch: bool,
    /// Whether memory that is not pinned goes through buffers that are.
    pub(super) staging: bool,
    /// By route. Shorter runs go to the kernel.
    pub(super) kernel_below: [usize; 3],
    kernel_works: bool,
    hbm: bool,
    faults: Vec<String>,
}

impl Paths {
    /// Sends a pattern through each path that `method` may use, and switches off those that fail.
    /// It is an error only if the plainest one does.
    pub fn check(device: &Device, method: Method) -> Result<Self, GpuError> {
        let scratch = self_check::Scratch::new(device)?;
        let plain = Self {
            device: device.clone(),
            pin: false,
            batch: false,
            staging: false,
            kernel_below: [0; 3],
            kernel_works: false,
            hbm: false,
            faults: Vec::new(),
        };
        scratch.round_trip(&plain, &scratch.host)?;

        let (mut paths, mut faults) = (plain.clone(), Vec::new());
        let mut passes = |what: &str, result: Result<(), GpuError>| {
            let fault = result.err().map(|error| format!("{what} failed, and is off: {error}"));
            faults.extend(fault.clone());
            fault.is_none()
        };
        let pinned = (scratch.host.pin(device))
            .map_err(|error| GpuError::Unusable(format!("{error}; {PIN_REMEDY}")));
        paths.pin =
            passes("pinning", pinned.and_then(|()| scratch.round_trip(&plain, &scratch.host)));
        paths.hbm = passes("the HBM tier's copy", scratch.round_trip(&plain, &scratch.hbm));
        let pools = [(paths.pin, &scratch.host), (paths.hbm, &scratch.hbm)];
        let pools: Vec<_> = pools.iter().filter(|(on, _)| *on).map(|&(_, pool)| pool).collect();
        let trips =
            |paths: Self| pools.iter().try_for_each(|pool| scratch.round_trip(&paths, pool));

        if method != Method::Plain && paths.pin {
            paths.batch = dma::can_batch(device.driver())
                && passes("batched DMA", trips(Self { batch: true, ..paths.clone() }));
            let kernel = Self { kernel_below: [usize::MAX; 3], ..paths.clone() };
            paths.kernel_works = method != Method::Dma && passes("the copy kernel", trips(kernel));
        }
        if let (Some(dma), Some(kernel)) = (paths.only(Method::Dma), paths.only(Method::Kernel)) {
            paths.kernel_below = match method {
                Method::Auto => {
                    let measured = crossover::measure(&scratch, &dma, &kernel);
                    paths.kernel_works = passes("the copy kernel", measured.clone().map(drop));
                    measured.unwrap_or_default()
                }
                _ => kernel.kernel_below,
            };
        }
        let staged = Self { staging: true, ..paths.clone() };
        paths.staging = method != Method::Plain
            && paths.pin
            && passes("staging", scratch.round_trip(&staged, &scratch.unpinned));
        Ok(Self { faults, ..paths })
    }

    /// The same check on memory that is shared as the HBM tier's is. It is apart from the rest, so
    /// that a host with no tier never makes those calls.
    pub fn check_shared_memory(&self) -> Result<(), GpuError> {
        let (scratch, len) = (self_check::Scratch::new(&self.device)?, self_check::SCRATCH_BYTES);
        let own = HbmSegment::create(&self.device, len, 1)?;
        let imported = HbmSegment::import(&self.device, own.as_fd(), len, own.stamp())?;
        scratch.round_trip(self, &imported.into())
    }

    /// These paths with one method for every run, if it passed its check.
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
