//! The part of CUDA's driver API and of HIP that we call. They differ in little but their names.
//!
//! `vendor_tests` checks every symbol, argument, field and constant against the vendors' own.

use std::ffi::{c_char, c_int, c_uint};
use std::fmt;

use super::library::Library;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Hip,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Cuda { "CUDA" } else { "HIP" })
    }
}

/// A driver's result code. It is a plain integer, since a newer driver may return codes that we do
/// not know.
pub type Code = c_int;
/// An opaque pointer, which only the driver dereferences.
pub type Handle = usize;
/// A host or device address.
pub type Address = usize;

pub const NO_DEVICE: Code = 100;
pub const REGISTER_PORTABLE_MAPPED: c_uint = 3;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_BLOCKING_UNTIMED: c_uint = 3;
pub const CAPTURE_RELAXED: c_int = 2;
pub const SOURCE_IN_STREAM_ORDER: c_int = 1;
pub const CUDA_OVERLAP_WITH_COMPUTE: c_uint = 1;
/// `hipMemcpyFlagExtPreferCE`, from HIP 7.16.
pub const HIP_PREFER_COPY_ENGINES: c_uint = 0x100;
pub const ALLOCATION_PINNED: c_int = 1;
pub const HANDLE_FILE: c_int = 1;
pub const LOCATION_DEVICE: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;
pub const GRANULARITY_MINIMUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CopyAttributes {
    pub source_order: c_int,
    pub source_hint: Location,
    pub target_hint: Location,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Default)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_kind: c_int,
    pub location: Location,
    pub windows_data: usize,
    pub flags: [u8; 8],
}

#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// HIP's device properties, of which only the architecture is read.
#[repr(C, align(8))]
pub struct HipProperties {
    pub before: [u8; 1160],
    pub architecture: [u8; 256],
    pub after: [u8; 56],
}

/// A driver function, which is `None` if the loaded library lacks it.
#[derive(Debug)]
pub struct Call<F> {
    pub name: &'static str,
    pub function: Option<F>,
}

/// Declares the driver's functions. Each line has our name, CUDA's name, HIP's name and the
/// arguments. An empty name means that the vendor has no such function.
macro_rules! calls {
    ($($field:ident = $cuda:literal | $hip:literal ($($argument:ty),*);)*) => {
        #[derive(Debug)]
        pub struct Calls {
            $(pub $field: Call<unsafe extern "C" fn($($argument),*) -> Code>,)*
        }

        impl Calls {
            pub fn resolve(library: &Library, vendor: Vendor) -> Self {
                Self {$($field: {
                    let name = if vendor == Vendor::Cuda { $cuda } else { $hip };
                    // SAFETY: this is the signature that the vendor's header gives the symbol.
                    Call { name, function: unsafe { library.function(name) } }
                },)*}
            }
        }

        #[cfg(test)]
        pub const SIGNATURES: &[([&str; 2], &[shape::Shape])] =
            &[$(([$cuda, $hip], &[$(<$argument as shape::Argument>::SHAPE),*]),)*];
    };
}

calls! {
    init = "cuInit" | "hipInit" (c_uint);
    version = "cuDriverGetVersion" | "hipRuntimeGetVersion" (*mut c_int);
    error_name = "cuGetErrorName" | "hipDrvGetErrorName" (Code, *mut *const c_char);
    clear_error = "" | "hipGetLastError" ();
    device_count = "cuDeviceGetCount" | "hipGetDeviceCount" (*mut c_int);
    device_get = "cuDeviceGet" | "hipDeviceGet" (*mut c_int, c_int);
    device_name = "cuDeviceGetName" | "hipDeviceGetName" (*mut u8, c_int, c_int);
    device_uuid = "cuDeviceGetUuid_v2" | "hipDeviceGetUuid" (*mut [u8; 16], c_int);
    device_bus = "cuDeviceGetPCIBusId" | "hipDeviceGetPCIBusId" (*mut u8, c_int, c_int);
    device_properties = "" | "hipGetDevicePropertiesR0600" (*mut HipProperties, c_int);
    context_retain = "cuDevicePrimaryCtxRetain" | "" (*mut Handle, c_int);
    context_set = "cuCtxSetCurrent" | "" (Handle);
    device_set = "" | "hipSetDevice" (c_int);
    capture_mode = "cuThreadExchangeStreamCaptureMode" | "hipThreadExchangeStreamCaptureMode"
        (*mut c_int);

    memory_info = "cuMemGetInfo_v2" | "hipMemGetInfo" (*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2" | "hipMalloc" (*mut Address, usize);
    free = "cuMemFree_v2" | "hipFree" (Address);
    pin = "cuMemHostRegister_v2" | "hipHostRegister" (Address, usize, c_uint);
    unpin = "cuMemHostUnregister" | "hipHostUnregister" (Address);
    pinned_address = "cuMemHostGetDevicePointer_v2" | "hipHostGetDevicePointer"
        (*mut Address, Address, c_uint);

    stream_create = "cuStreamCreate" | "hipStreamCreateWithFlags" (*mut Handle, c_uint);
    stream_destroy = "cuStreamDestroy_v2" | "hipStreamDestroy" (Handle);
    stream_synchronize = "cuStreamSynchronize" | "hipStreamSynchronize" (Handle);
    stream_wait = "cuStreamWaitEvent" | "hipStreamWaitEvent" (Handle, Handle, c_uint);
    event_create = "cuEventCreate" | "hipEventCreateWithFlags" (*mut Handle, c_uint);
    event_destroy = "cuEventDestroy_v2" | "hipEventDestroy" (Handle);
    event_record = "cuEventRecord" | "hipEventRecord" (Handle, Handle);
    event_synchronize = "cuEventSynchronize" | "hipEventSynchronize" (Handle);

    copy_h2d = "cuMemcpyHtoDAsync_v2" | "hipMemcpyHtoDAsync" (Address, Address, usize, Handle);
    copy_d2h = "cuMemcpyDtoHAsync_v2" | "hipMemcpyDtoHAsync" (Address, Address, usize, Handle);
    copy_d2d = "cuMemcpyDtoDAsync_v2" | "hipMemcpyDtoDAsync" (Address, Address, usize, Handle);
    // This is CUDA 12.8's signature, which later drivers keep. The `_v2` form needs CUDA 13.
    batch = "cuMemcpyBatchAsync" | "hipMemcpyBatchAsync" (
        *mut Address, *mut Address, *mut usize, usize,
        *mut CopyAttributes, *mut usize, usize, *mut usize, Handle
    );

    module_load = "cuModuleLoadData" | "hipModuleLoadData" (*mut Handle, Address);
    module_function = "cuModuleGetFunction" | "hipModuleGetFunction"
        (*mut Handle, Handle, *const c_char);
    launch = "cuLaunchKernel" | "hipModuleLaunchKernel" (
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint,
        Handle, *mut *mut usize, *mut Address
    );

    granularity = "cuMemGetAllocationGranularity" | "hipMemGetAllocationGranularity"
        (*mut usize, *const AllocationProperties, c_int);
    create = "cuMemCreate" | "hipMemCreate" (*mut Handle, usize, *const AllocationProperties, u64);
    release = "cuMemRelease" | "hipMemRelease" (Handle);
    export = "cuMemExportToShareableHandle" | "hipMemExportToShareableHandle"
        (Address, Handle, c_int, u64);
    import = "cuMemImportFromShareableHandle" | "hipMemImportFromShareableHandle"
        (*mut Handle, usize, c_int);
    reserve = "cuMemAddressReserve" | "hipMemAddressReserve"
        (*mut Address, usize, usize, Address, u64);
    unreserve = "cuMemAddressFree" | "hipMemAddressFree" (Address, usize);
    map = "cuMemMap" | "hipMemMap" (Address, usize, usize, Handle, u64);
    unmap = "cuMemUnmap" | "hipMemUnmap" (Address, usize);
    set_access = "cuMemSetAccess" | "hipMemSetAccess" (Address, usize, *const Access, usize);
}

/// Describes the arguments of each call, for the tests to compare with the headers.
#[cfg(test)]
pub mod shape {
    use super::*;

    /// An argument's size, and the size of what it points to if we read or write that.
    pub type Shape = (usize, Option<usize>);

    pub trait Argument: Sized {
        const SHAPE: Shape = (size_of::<Self>(), None);
    }
    impl Argument for c_int {}
    impl Argument for c_uint {}
    impl Argument for usize {}
    impl Argument for u64 {}
    impl<T> Argument for *mut T {
        const SHAPE: Shape = (size_of::<Self>(), Some(size_of::<T>()));
    }
    impl<T> Argument for *const T {
        const SHAPE: Shape = <*mut T>::SHAPE;
    }
}
