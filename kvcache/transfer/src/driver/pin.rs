//! Registers host memory with a driver, so that a GPU can reach it without the CPU.

use super::abi::{Address, REGISTER_PORTABLE_MAPPED};
use super::{Device, GpuError};

#[derive(Debug)]
pub struct Pin {
    pub device: Device,
    host_address: Address,
    /// The address that a GPU kernel must use. On AMD it can differ from the host's.
    pub device_address: Address,
}

impl Pin {
    /// # Safety
    /// The range must stay mapped until the pin is dropped.
    pub unsafe fn new(device: &Device, address: Address, len: usize) -> Result<Self, GpuError> {
        let (bound, host_address) = (device.bind()?, address);
        // SAFETY: the caller keeps the range mapped for as long as it is registered.
        unsafe { call!(&bound, pin(host_address, len, REGISTER_PORTABLE_MAPPED)) }?;
        let mut pin = Self { device: device.clone(), host_address, device_address: 0 };
        // SAFETY: the pointer is to a live integer, and the range is registered.
        unsafe { call!(&bound, pinned_address(&mut pin.device_address, host_address, 0)) }?;
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(bound) = self.device.bind() {
            // SAFETY: the range is registered, and no copy is using it, since a copy keeps its
            // memory alive until it ends.
            let _ = unsafe { call!(&bound, unpin(self.host_address)) };
        }
    }
}
