//! Finds and starts a vendor's driver.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt};

use super::GpuError;
use super::abi::{Calls, Code, NO_DEVICE, Vendor};
use super::library::Library;

/// The environment variable that names the driver's library, for a process that cannot take it from
/// torch.
pub const DRIVER_VARIABLE: &str = "KVCACHE_GPU_DRIVER";

const HIP_NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// Calls a driver function, and turns its code into a `Result`. It needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $field:ident($($argument:expr),* $(,)?)) => {{
        let driver: &$crate::driver::Driver = $driver;
        let call = &driver.calls.$field;
        match call.function {
            Some(function) => driver.check(call.name, function($($argument),*)),
            None => Err($crate::driver::GpuError::Missing(call.name)),
        }
    }};
}

#[derive(Debug)]
pub struct Driver {
    vendor: Vendor,
    version: (i32, i32),
    pub(crate) library: Library,
    pub(crate) calls: Calls,
}

impl Driver {
    /// The first installed driver that has a GPU.
    pub fn find() -> Result<Arc<Self>, GpuError> {
        if let Some(path) = env::var_os(DRIVER_VARIABLE).filter(|path| !path.is_empty()) {
            return Self::open(Path::new(&path));
        }
        let rocm = PathBuf::from(env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into()));
        let hip = HIP_NAMES.map(PathBuf::from).into_iter();
        let hip = hip.chain(HIP_NAMES.map(|name| rocm.join("lib").join(name)));
        // Load at most one HIP runtime: two in one process interfere with each other.
        let hip = std::iter::once_with(|| hip.into_iter().find(|path| Library::open(path).is_ok()));
        let tried = "neither libcuda.so.1 nor libamdhip64.so loads";
        Self::first_working(std::iter::once("libcuda.so.1".into()).chain(hip.flatten()), tried)
    }

    /// The driver that this process has loaded already. A second copy of the library would reject
    /// the first one's streams.
    pub fn in_use() -> Result<Arc<Self>, GpuError> {
        let mapped = ["libamdhip64", "libcuda.so"].into_iter().filter_map(Library::mapped);
        Self::first_working(mapped, "this process has mapped neither libcuda nor libamdhip64")
    }

    fn first_working(
        paths: impl Iterator<Item = PathBuf>,
        tried: &str,
    ) -> Result<Arc<Self>, GpuError> {
        let mut failure = GpuError::NoDriver(tried.into());
        for path in paths {
            match Self::open(&path) {
                Ok(driver) => return Ok(driver),
                Err(GpuError::NoDriver(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub fn open(path: &Path) -> Result<Arc<Self>, GpuError> {
        let library = Library::open(path).map_err(GpuError::NoDriver)?;
        let vendor = match (library.symbol("hipInit"), library.symbol("cuInit")) {
            (Some(_), _) => Vendor::Hip,
            (_, Some(_)) => Vendor::Cuda,
            _ => return Err(GpuError::NoDriver(format!("{path:?} is neither CUDA's nor HIP's"))),
        };
        let calls = Calls::resolve(&library, vendor);
        let mut driver = Self { vendor, version: (0, 0), library, calls };
        // SAFETY: this call takes no pointer.
        let started = unsafe { call!(&driver, init(0)) };
        // With no GPU, some releases of HIP fail `hipInit` with another code.
        match (started, driver.gpu_count()) {
            (Err(GpuError::Call { code: NO_DEVICE, .. }), _)
            | (_, Ok(0) | Err(GpuError::Call { code: NO_DEVICE, .. })) => {
                return Err(GpuError::NoDevice(vendor));
            }
            (started, count) => started.and(count)?,
        };
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(&driver, version(&mut version)) }?;
        driver.version = match vendor {
            Vendor::Cuda => (version / 1000, version % 1000 / 10),
            Vendor::Hip => (version / 10_000_000, version / 100_000 % 100),
        };
        Ok(Arc::new(driver))
    }

    pub fn vendor(&self) -> Vendor {
        self.vendor
    }

    pub(crate) fn is_hip_before(&self, version: (i32, i32)) -> bool {
        self.vendor == Vendor::Hip && self.version < version
    }

    pub(crate) fn gpu_count(&self) -> Result<i32, GpuError> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, device_count(&mut count)) }?;
        Ok(count)
    }

    pub(crate) fn check(&self, call: &'static str, code: Code) -> Result<(), GpuError> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: the driver gives a static C string, or leaves the pointer null.
        let name = unsafe {
            // HIP remembers each thread's last error. Clear it, or torch would report it as its
            // own.
            let clear = || self.calls.clear_error.function.map(|clear| clear());
            clear();
            if self.calls.error_name.function.map(|describe| describe(code, &mut name)) != Some(0) {
                clear();
            }
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(GpuError::Call { call, code, name: name.to_string_lossy().into_owned() })
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}.{}", self.vendor, self.version.0, self.version.1)
    }
}
