//! The methods of [`Memory`] that need a GPU: allocating, pinning, and slow, simple copies for
//! checks.

use super::dma::{self, Route};
use crate::Memory;
use crate::driver::abi::Address;
use crate::driver::{Device, GpuError, Pin, Stream};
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
    /// Allocates memory on a GPU. The contents are uninitialised.
    pub fn on_gpu(device: &Device, len: usize) -> Result<Self, GpuError> {
        let (bound, mut address) = (device.bind()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(&bound, allocate(&mut address, len)) }?;
        let allocation = Allocation { device: device.clone(), address };
        // SAFETY: the range is the GPU's until the allocation drops.
        Ok(unsafe { Self::owned_by(allocation, address, len, Some(device.clone())) })
    }

    /// Pins a small buffer. Pin a pool through a [`PinBudget`](super::PinBudget) instead.
    pub fn pin(&self, device: &Device) -> Result<(), GpuError> {
        if !self.is_pinned() {
            let _ = self.pin.set(self.register(device)?);
        }
        Ok(())
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pin.get().is_some()
    }

    /// The caller must store the pin in this memory, or drop it before this memory.
    pub(super) fn register(&self, device: &Device) -> Result<Pin, GpuError> {
        // SAFETY: the range is mapped, and a `Memory` drops its pin before its mapping.
        unsafe { Pin::new(device, self.address(), self.size()) }
    }

    /// This memory's address on `device`, if it is that GPU's own memory or is pinned for it.
    pub(super) fn address_on(&self, device: &Device) -> Option<Address> {
        match (self.device(), self.pin.get()) {
            (Some(own), _) => (own == device).then_some(self.address()),
            (None, Some(pin)) if pin.device == *device => Some(pin.device_address),
            _ => None,
        }
    }

    /// Like [`Self::write`], but it also works on GPU memory.
    pub fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), GpuError> {
        let Some(device) = self.device() else {
            self.write(offset, bytes);
            return Ok(());
        };
        let (source, len) = (bytes.as_ptr() as Address, bytes.len());
        let piece = Piece { source, target: self.address_of(offset, len), len };
        // SAFETY: `address_of` checked the target, and the source is borrowed throughout.
        unsafe { copy_now(device, Route::HostToDevice, piece) }
    }

    /// Like [`Self::read`], but it also works on GPU memory.
    pub fn download(&self, offset: usize, len: usize) -> Result<Vec<u8>, GpuError> {
        let mut bytes = vec![0; len];
        let Some(device) = self.device() else {
            self.read(offset, &mut bytes);
            return Ok(bytes);
        };
        let target = bytes.as_mut_ptr() as Address;
        let piece = Piece { source: self.address_of(offset, len), target, len };
        // SAFETY: `address_of` checked the source, and the target is ours throughout.
        unsafe { copy_now(device, Route::DeviceToHost, piece) }?;
        Ok(bytes)
    }
}

/// # Safety
/// Both ranges must be valid for `route` until this returns.
unsafe fn copy_now(device: &Device, route: Route, piece: Piece) -> Result<(), GpuError> {
    let (stream, _bound) = (Stream::new(device)?, device.bind()?);
    // SAFETY: the caller keeps the ranges valid, and the stream is drained before this returns.
    let queued = unsafe { dma::queue_one(&stream, route, piece) };
    queued.and(stream.drain())
}
