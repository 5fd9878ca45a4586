//! Tests each copy path on a GPU, before any KV depends on it.

use std::os::fd::AsFd;

use super::scratch::{SCRATCH_BYTES, Scratch};
use super::{HbmSegment, Method, Paths, crossover, dma};
use crate::driver::{Device, GpuError};

/// What to do when a driver refuses to pin memory.
pub const PIN_REMEDY: &str =
    "raise the memlock limit (`ulimit -l`) and, on AMD, set amdgpu's no_system_mem_limit";

impl Paths {
    /// Sends a test pattern through each path that `method` may use, and switches off the paths
    /// that fail. Returns an error only if plain DMA fails.
    pub fn check(device: &Device, method: Method) -> Result<Self, GpuError> {
        let scratch = Scratch::new(device)?;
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

    /// Runs the same check on memory that is shared between processes, as the HBM tier's is. It is
    /// a separate step, so that a host without that tier never makes those driver calls.
    pub fn check_shared_memory(&self) -> Result<(), GpuError> {
        let (scratch, len) = (Scratch::new(&self.device)?, SCRATCH_BYTES);
        let own = HbmSegment::create(&self.device, len, 1)?;
        let imported = HbmSegment::import(&self.device, own.as_fd(), len, own.stamp())?;
        scratch.round_trip(self, &imported.into())
    }
}
