//! Registers host memory with a driver, so that a GPU can reach it without the CPU.

use super::abi::{Address, REGISTER_PORTABLE_MAPPED};
use super::{Device, GpuError};
use crate::Memory;

#[derive(Debug)]
pub(crate) struct Pin {
    device: Device,
    host_address: Address,
    /// What a kernel must use. On AMD it can differ from the host's.
    device_address: Address,
}

impl Memory {
    /// For a little memory. A [`PinBudget`](super::PinBudget) pins a pool.
    pub fn pin(&self, device: &Device) -> Result<(), GpuError> {
        if !self.is_pinned() {
            let _ = self.pin.set(self.register(device)?);
        }
        Ok(())
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pin.get().is_some()
    }

    /// The caller puts the pin into this memory, or drops it first.
    pub(super) fn register(&self, device: &Device) -> Result<Pin, GpuError> {
        let (bound, host_address) = (device.bind()?, self.address());
        // SAFETY: the range is mapped, and a `Memory` drops its pin before its mapping.
        unsafe { call!(&bound, pin(host_address, self.size(), REGISTER_PORTABLE_MAPPED)) }?;
        let mut pin = Pin { device: device.clone(), host_address, device_address: 0 };
        // SAFETY: the pointer is to a live integer, and the range is registered.
        unsafe { call!(&bound, pinned_address(&mut pin.device_address, host_address, 0)) }?;
        Ok(pin)
    }

    /// Where `device` finds this memory, if it is that GPU's own or pinned for it.
    pub(super) fn address_on(&self, device: &Device) -> Option<Address> {
        match (self.device(), self.pin.get()) {
            (Some(own), _) => (own == device).then_some(self.address()),
            (None, Some(pin)) if pin.device == *device => Some(pin.device_address),
            _ => None,
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(bound) = self.device.bind() {
            // SAFETY: the range is registered, and every copy keeps its memory until it has ended.
            let _ = unsafe { call!(&bound, unpin(self.host_address)) };
        }
    }
}
