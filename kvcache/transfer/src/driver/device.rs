//! Lists and opens GPUs, and makes one current on the calling thread.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::abi::{CAPTURE_RELAXED, Handle, HipProperties};
use super::{Driver, GpuError, Vendor};
use crate::numa;

/// What is known of a GPU without taking any of its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuInfo {
    /// The GPU's index, which is valid only in this process. Other processes know the GPU by
    /// `uuid`.
    pub ordinal: i32,
    pub uuid: String,
    pub name: String,
    pub numa_node: Option<u32>,
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.uuid, self.name)
    }
}

impl Driver {
    pub fn gpus(&self) -> Result<Vec<GpuInfo>, GpuError> {
        (0..self.gpu_count()?).map(|ordinal| Ok(self.describe(ordinal)?.0)).collect()
    }

    /// The one GPU whose UUID starts with `wanted`, in any letter case, with or without `GPU-`.
    pub fn gpu_named(&self, wanted: &str) -> Result<GpuInfo, GpuError> {
        let bare = |uuid: &str| uuid.trim().to_lowercase().trim_start_matches("gpu-").to_owned();
        let (gpus, start) = (self.gpus()?, bare(wanted));
        let mut matching = gpus.iter().filter(|gpu| bare(&gpu.uuid).starts_with(&start));
        match (matching.next(), matching.next()) {
            // Refuse a short prefix: it is more likely an index, and indexes differ between
            // processes.
            (Some(gpu), None) if start.len() >= 4 => Ok(gpu.clone()),
            _ => Err(GpuError::NoSuchGpu {
                wanted: wanted.into(),
                known: gpus.iter().map(GpuInfo::to_string).collect::<Vec<_>>().join(", "),
            }),
        }
    }

    fn describe(&self, ordinal: i32) -> Result<(GpuInfo, c_int), GpuError> {
        let (mut device, mut name, mut bus, mut uuid) = (0, [0; 256], [0; 32], [0; 16]);
        // SAFETY: each buffer is as long as the call is told, or as its type says.
        unsafe {
            call!(self, device_get(&mut device, ordinal))?;
            call!(self, device_name(name.as_mut_ptr(), name.len() as c_int, device))?;
            call!(self, device_bus(bus.as_mut_ptr(), bus.len() as c_int, device))?;
            call!(self, device_uuid(&mut uuid, device))?;
        }
        let (uuid, numa_node) = (format_uuid(uuid), numa::node_of_pci_device(&text(&bus)));
        Ok((GpuInfo { ordinal, uuid, name: text(&name), numa_node }, device))
    }
}

fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// Formats a UUID as `nvidia-smi -L` or `rocminfo` prints it. AMD's bytes are hexadecimal text
/// already.
fn format_uuid(uuid: [u8; 16]) -> String {
    if uuid.iter().all(u8::is_ascii_hexdigit) {
        return format!("GPU-{}", String::from_utf8_lossy(&uuid));
    }
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// A GPU, opened in its primary context, which torch uses too. The context lasts as long as the
/// process.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    driver: Arc<Driver>,
    info: GpuInfo,
    context: Handle,
    kernels: OnceLock<Result<Kernels, GpuError>>,
}

/// Handles to our kernels on one GPU. Their module stays loaded for as long as the context lives.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    pub copy: Handle,
    pub compute: Handle,
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.info(), f)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.info() == other.info()
    }
}

impl Device {
    pub fn open(driver: &Arc<Driver>, ordinal: i32) -> Result<Self, GpuError> {
        let ((info, device), mut context) = (driver.describe(ordinal)?, 0);
        if driver.vendor() == Vendor::Cuda {
            // SAFETY: the pointer is to a live handle.
            unsafe { call!(driver, context_retain(&mut context, device)) }?;
        }
        let (driver, kernels) = (Arc::clone(driver), OnceLock::new());
        Ok(Self(Arc::new(Inner { driver, info, context, kernels })))
    }

    pub fn info(&self) -> &GpuInfo {
        &self.0.info
    }

    pub fn driver(&self) -> &Driver {
        &self.0.driver
    }

    /// The GPU's free and total bytes, counting the use of all processes.
    pub fn memory(&self) -> Result<(u64, u64), GpuError> {
        let (bound, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(&bound, memory_info(&mut free, &mut total)) }?;
        Ok((free as u64, total as u64))
    }

    pub(crate) fn kernels(&self) -> &OnceLock<Result<Kernels, GpuError>> {
        &self.0.kernels
    }

    /// The GPU's architecture, such as `gfx942:sramecc+:xnack-`. Only HIP reports one.
    pub(crate) fn architecture(&self) -> Result<String, GpuError> {
        let mut found = HipProperties { before: [0; _], architecture: [0; _], after: [0; _] };
        // SAFETY: the pointer is to a live struct of the size that this symbol's name fixes.
        unsafe { call!(self.driver(), device_properties(&mut found, self.info().ordinal)) }?;
        Ok(text(&found.architecture))
    }

    /// Makes this GPU current on the calling thread.
    pub(crate) fn bind(&self) -> Result<DeviceGuard<'_>, GpuError> {
        let (driver, mut mode) = (self.driver(), CAPTURE_RELAXED);
        // SAFETY: the context was retained and is never released, and `mode` is a live integer.
        unsafe {
            match driver.vendor() {
                Vendor::Cuda => call!(driver, context_set(self.0.context))?,
                Vendor::Hip => call!(driver, device_set(self.info().ordinal))?,
            }
            // In the default capture mode, a wait on this thread would invalidate a graph that the
            // engine is capturing.
            call!(driver, capture_mode(&mut mode))?;
        }
        Ok(DeviceGuard { driver, mode })
    }
}

/// Gives access to the driver while a GPU is current. On drop it restores the thread's capture
/// mode.
pub(crate) struct DeviceGuard<'a> {
    driver: &'a Driver,
    mode: c_int,
}

impl std::ops::Deref for DeviceGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for DeviceGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live integer.
        let _ = unsafe { call!(self.driver, capture_mode(&mut self.mode)) };
    }
}
