//! Our own GPU streams, and the events that order them with the engine's streams.

use super::abi::{EVENT_BLOCKING_UNTIMED, Handle, STREAM_NON_BLOCKING};
use super::{Device, GpuError};

/// A GPU event, which marks a point in a stream. A copy that waits for it sees everything queued
/// before it.
#[derive(Debug)]
pub struct Fence {
    device: Device,
    event: Handle,
}

impl Fence {
    /// # Safety
    /// `stream` must be null or a live stream of `device`.
    pub(crate) unsafe fn record(device: &Device, stream: Handle) -> Result<Self, GpuError> {
        let (bound, mut event) = (device.bind()?, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(&bound, event_create(&mut event, EVENT_BLOCKING_UNTIMED)) }?;
        let fence = Self { device: device.clone(), event };
        // SAFETY: the event is new, and the caller guarantees that the stream is live.
        unsafe { call!(&bound, event_record(event, stream)) }?;
        Ok(fence)
    }

    /// Blocks until the event is reached. This sleeps, whereas synchronising a stream would spin on
    /// one of the engine's cores.
    pub(crate) fn wait(&self) -> Result<(), GpuError> {
        let bound = self.device.bind()?;
        // SAFETY: the event is destroyed only when `self` is dropped.
        unsafe { call!(&bound, event_synchronize(self.event)) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Ok(bound) = self.device.bind() {
            // SAFETY: the event is ours. The driver keeps it for any stream that still waits.
            let _ = unsafe { call!(&bound, event_destroy(self.event)) };
        }
    }
}

/// A non-blocking stream: it does not wait for the null stream, which the engine may be using.
#[derive(Debug)]
pub struct Stream {
    pub device: Device,
    pub handle: Handle,
}

impl Stream {
    pub fn new(device: &Device) -> Result<Self, GpuError> {
        let (bound, mut handle) = (device.bind()?, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(&bound, stream_create(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Self { device: device.clone(), handle })
    }

    pub fn fence(&self) -> Result<Fence, GpuError> {
        // SAFETY: the stream is destroyed only when `self` is dropped.
        unsafe { Fence::record(&self.device, self.handle) }
    }

    /// Makes everything that is queued from now on wait for `fence`.
    pub fn wait_for(&self, fence: &Fence) -> Result<(), GpuError> {
        let bound = self.device.bind()?;
        // SAFETY: both handles are live.
        unsafe { call!(&bound, stream_wait(self.handle, fence.event, 0)) }
    }

    /// Waits for all queued work. Even after an error none of it is still running: it has ended, or
    /// its context has been lost.
    pub fn drain(&self) -> Result<(), GpuError> {
        self.fence().and_then(|fence| fence.wait()).or_else(|_| {
            let _bound = self.device.bind();
            // SAFETY: the stream is live, and knows its own context.
            unsafe { call!(self.device.driver(), stream_synchronize(self.handle)) }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(bound) = self.device.bind() {
            // SAFETY: the stream is ours.
            let _ = unsafe { call!(&bound, stream_destroy(self.handle)) };
        }
    }
}
