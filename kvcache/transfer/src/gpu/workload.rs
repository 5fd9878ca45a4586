//! Stands in for an engine's compute stream, in checks and benchmarks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dma::{self, Route};
use super::kernels;
use crate::Memory;
use crate::driver::{Device, Fence, GpuError, Kernels, Stream};
use crate::plan::Piece;

/// This must be larger than a GPU's L2 cache, and a power of two.
const DATA_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Workload {
    stream: Stream,
    data: Memory,
    blocks: usize,
    rounds: usize,
    in_use: Vec<Arc<Memory>>,
}

impl Workload {
    /// Calibrates a kernel that runs on `blocks` blocks of threads for about `duration`.
    pub fn new(device: &Device, blocks: usize, duration: Duration) -> Result<Self, GpuError> {
        let (stream, data) = (Stream::new(device)?, Memory::on_gpu(device, DATA_BYTES)?);
        let mut workload = Self { stream, data, blocks, rounds: 1, in_use: Vec::new() };
        workload.time()?; // The first launch also loads the kernel.
        loop {
            // Take the shorter of two runs, since a pause of this thread would look like GPU time.
            let taken = workload.time()?.min(workload.time()?);
            if taken >= duration / 4 {
                let rounds = workload.rounds as f64 * duration.div_duration_f64(taken);
                workload.rounds = rounds.ceil() as usize;
                return Ok(workload);
            }
            workload.rounds = (workload.rounds.checked_mul(2))
                .ok_or_else(|| GpuError::Unusable("the compute kernel takes no time".into()))?;
        }
    }

    /// Runs the kernel once.
    pub fn time(&mut self) -> Result<Duration, GpuError> {
        let started = Instant::now();
        self.queue_compute()?;
        self.drain()?;
        Ok(started.elapsed())
    }

    pub fn queue_compute(&mut self) -> Result<(), GpuError> {
        let device = &self.stream.device;
        let (kernel, _bound) = (Kernels::of(device)?.compute, device.bind()?);
        let arguments = [self.data.address(), DATA_BYTES / size_of::<u32>() - 1, self.rounds];
        // SAFETY: the mask keeps the kernel inside `data`, which is dropped after a drain.
        unsafe { kernels::launch(&self.stream, kernel, self.blocks, arguments) }
    }

    /// Both buffers must be on this GPU, and have the same size.
    pub fn queue_copy(&mut self, from: &Arc<Memory>, to: &Arc<Memory>) -> Result<(), GpuError> {
        let device = &self.stream.device;
        if [from.device(), to.device()] != [Some(device); 2] || from.size() != to.size() {
            return Err(GpuError::Unusable("the buffers do not match".into()));
        }
        let _bound = device.bind()?;
        self.in_use.extend([from, to].map(Arc::clone));
        let piece = Piece { source: from.address(), target: to.address(), len: to.size() };
        // SAFETY: `in_use` keeps both until the stream has drained.
        unsafe { dma::queue_one(&self.stream, Route::DeviceToDevice, piece) }
    }

    pub fn fence(&self) -> Result<Fence, GpuError> {
        self.stream.fence()
    }

    pub fn drain(&mut self) -> Result<(), GpuError> {
        let drained = self.stream.drain();
        self.in_use.clear();
        drained
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        let _ = self.drain();
    }
}
