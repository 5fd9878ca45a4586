//! GPU memory of our own, and slow, plain access to it for checks.

use super::abi::Address;
use super::dma::{self, Route};
use super::stream::Stream;
use super::{Device, GpuError};
use crate::Memory;
use crate::plan::Piece;

struct Allocation {
    device: Device,
    address: Address,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(bound) = self.device.bind() {
            // SAFETY: the allocation is ours, and the `Memory` that used it is being dropped.
            let _ = unsafe { call!(&bound, free(self.address)) };
        }
    }
}

impl Memory {
    /// Its content is arbitrary.
    pub fn on_gpu(device: &Device, len: usize) -> Result<Self, GpuError> {
        let (bound, mut address) = (device.bind()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(&bound, allocate(&mut address, len)) }?;
        let allocation = Allocation { device: device.clone(), address };
        // SAFETY: the range is the GPU's until the allocation drops.
        Ok(unsafe { Self::owned_by(allocation, address, len, Some(device.clone())) })
    }

    /// As [`Self::write`], wherever the memory is.
    pub fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), GpuError> {
        let Some(device) = self.device() else {
            self.write(offset, bytes);
            return Ok(());
        };
        let (source, len) = (bytes.as_ptr() as Address, bytes.len());
        let piece = Piece { source, target: self.address_of(offset, len), len };
        // SAFETY: `address_of` checked the target, and the source is borrowed throughout.
        unsafe { copy_now(device, Route::In, piece) }
    }

    /// As [`Self::read`], wherever the memory is.
    pub fn download(&self, offset: usize, len: usize) -> Result<Vec<u8>, GpuError> {
        let mut bytes = vec![0; len];
        let Some(device) = self.device() else {
            self.read(offset, &mut bytes);
            return Ok(bytes);
        };
        let target = bytes.as_mut_ptr() as Address;
        let piece = Piece { source: self.address_of(offset, len), target, len };
        // SAFETY: `address_of` checked the source, and the target is ours throughout.
        unsafe { copy_now(device, Route::Out, piece) }?;
        Ok(bytes)
    }
}

/// # Safety
/// Both ranges must be valid for `route` until this returns.
unsafe fn copy_now(device: &Device, route: Route, piece: Piece) -> Result<(), GpuError> {
    let (stream, _bound) = (Stream::new(device)?, device.bind()?);
    // SAFETY: the caller vouches for the ranges, and the stream is drained before returning.
    let queued = unsafe { dma::queue_one(&stream, route, piece) };
    queued.and(stream.drain())
}
