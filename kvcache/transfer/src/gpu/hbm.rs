//! GPU memory that processes share by passing a file descriptor.
//!
//! Such memory lives until its last user releases it, and needs no shared IPC or PID namespace. The
//! drivers' older IPC handles guarantee neither.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::scratch::{ensure_equal, pattern};
use crate::Memory;
use crate::driver::abi::{
    ACCESS_READ_WRITE, ALLOCATION_PINNED, Access, Address, AllocationProperties,
    GRANULARITY_MINIMUM, HANDLE_FILE, Handle, LOCATION_DEVICE, Location,
};
use crate::driver::{Device, GpuError};

/// A segment ends in a pattern, its stamp, by which an importer checks that it has mapped the right
/// memory.
const STAMP_BYTES: usize = 4096;
/// HIP reports a granularity of 4 KiB, but is slow with less than this.
const GRANULARITY_MIN: usize = 2 << 20;

#[derive(Debug)]
pub struct HbmSegment {
    file: OwnedFd,
    stamp: u64,
    memory: Memory,
}

impl HbmSegment {
    /// A segment's size must be a multiple of this.
    pub fn granularity(device: &Device) -> Result<usize, GpuError> {
        let (bound, mut bytes, wanted) = (device.bind()?, 0, properties(device));
        // SAFETY: the pointers are live.
        unsafe { call!(&bound, granularity(&mut bytes, &wanted, GRANULARITY_MINIMUM)) }?;
        Ok(bytes.max(GRANULARITY_MIN))
    }

    pub fn create(device: &Device, len: usize, stamp: u64) -> Result<Self, GpuError> {
        let (bound, mut handle, mut file) = (device.bind()?, 0, -1 as c_int);
        // SAFETY: the pointers are live.
        unsafe { call!(&bound, create(&mut handle, len, &properties(device), 0)) }?;
        let memory = Mapping::of(device, handle, len)?;
        memory.upload(usable_bytes(len), &pattern(stamp, STAMP_BYTES.min(len)))?;
        // SAFETY: `memory` keeps the handle, and the driver writes a descriptor that is then ours.
        let file = unsafe {
            call!(&bound, export(&raw mut file as Address, handle, HANDLE_FILE, 0))?;
            OwnedFd::from_raw_fd(file)
        };
        Ok(Self { file, stamp, memory })
    }

    /// Maps another process's segment, and checks its stamp.
    pub fn import(
        device: &Device,
        file: BorrowedFd<'_>,
        len: usize,
        stamp: u64,
    ) -> Result<Memory, GpuError> {
        let (bound, mut handle, file) = (device.bind()?, 0, file.as_raw_fd());
        let argument =
            if bound.is_hip_before((7, 1)) { &raw const file as usize } else { file as usize };
        // SAFETY: the descriptor is open, and is passed as this release of the driver takes it.
        unsafe { call!(&bound, import(&mut handle, argument, HANDLE_FILE)) }?;
        let memory = Mapping::of(device, handle, len)?;
        let found = memory.download(usable_bytes(len), STAMP_BYTES.min(len))?;
        ensure_equal(&found, &pattern(stamp, STAMP_BYTES))?;
        Ok(memory)
    }

    /// Like [`Self::import`], but keeps the descriptor, so that this process can share the segment
    /// too.
    pub fn adopt(device: &Device, file: OwnedFd, len: usize, stamp: u64) -> Result<Self, GpuError> {
        Ok(Self { memory: Self::import(device, file.as_fd(), len, stamp)?, file, stamp })
    }

    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// The bytes before the stamp.
    pub fn usable_bytes(&self) -> usize {
        usable_bytes(self.size())
    }

    pub fn stamp(&self) -> u64 {
        self.stamp
    }
}

impl AsFd for HbmSegment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn usable_bytes(len: usize) -> usize {
    len.saturating_sub(STAMP_BYTES)
}

fn location(device: &Device) -> Location {
    Location { kind: LOCATION_DEVICE, id: device.info().ordinal }
}

fn properties(device: &Device) -> AllocationProperties {
    let (kind, handle_kind, location) = (ALLOCATION_PINNED, HANDLE_FILE, location(device));
    AllocationProperties { kind, handle_kind, location, ..Default::default() }
}

/// A mapping of a driver allocation. On drop it undoes whichever steps succeeded.
struct Mapping {
    device: Device,
    handle: Handle,
    len: usize,
    address: Option<Address>,
    mapped: bool,
}

impl Mapping {
    /// Maps `handle`, and takes ownership of it.
    fn of(device: &Device, handle: Handle, len: usize) -> Result<Memory, GpuError> {
        let mut mapping =
            Self { device: device.clone(), handle, len, address: None, mapped: false };
        let (bound, mut address) = (device.bind()?, 0);
        let access = Access { location: location(device), flags: ACCESS_READ_WRITE };
        // SAFETY: the range is newly reserved, and the driver refuses a `len` past the handle's.
        // It then stays mapped for reading and writing until `mapping` drops.
        unsafe {
            call!(&bound, reserve(&mut address, len, GRANULARITY_MIN, 0, 0))?;
            mapping.address = Some(address);
            call!(&bound, map(address, len, 0, handle, 0))?;
            mapping.mapped = true;
            call!(&bound, set_access(address, len, &access, 1))?;
            Ok(Memory::owned_by(mapping, address, len, Some(device.clone())))
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Ok(bound) = self.device.bind() else { return };
        // SAFETY: the mapping, the range and the handle are ours. No copy is using them, since a
        // copy keeps its memory alive until it ends.
        unsafe {
            if let Some(address) = self.address {
                if self.mapped {
                    let _ = call!(&bound, unmap(address, self.len));
                }
                let _ = call!(&bound, unreserve(address, self.len));
            }
            let _ = call!(&bound, release(self.handle));
        }
    }
}
