//! Copies between host memory and the pool on a few threads.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};

use crossbeam_channel::Sender;

use crate::driver::{Fence, GpuError};
use crate::layer_order::LayerOrder;
use crate::{CopyEngine, Kernel, Plan, Tuner};

/// Threads take large chunks at first, since each chunk starts with cold prefetchers. They take
/// smaller ones towards the end, so that they finish together.
const CHUNK_BYTES: Range<usize> = 256 << 10..2 << 20;
const CHUNK_ALIGNMENT: usize = 16 << 10;
/// A few cores use up a socket's memory bandwidth; more would only take cores from the engine.
const DEFAULT_THREADS_MAX: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Debug)]
pub struct HostEngine {
    /// If this is `None`, each copy uses the kernel that the [`Tuner`] found fastest for it.
    kernel: Option<Kernel>,
    chunk_bytes: Range<usize>,
    threads: usize,
    queue: Sender<Arc<Job>>,
}

/// One copy, which the threads share by claiming chunks of it.
#[derive(Debug)]
struct Job {
    plan: Plan,
    layer_order: Option<LayerOrder>,
    kernel: Option<Kernel>,
    chunk_bytes: Range<usize>,
    threads: usize,
    claimed_bytes: AtomicUsize,
    bytes_left: AtomicUsize,
    caller: Thread,
}

impl Job {
    fn chunk_end(&self, start: usize) -> Option<usize> {
        let left = self.plan.bytes().checked_sub(start).filter(|&left| left > 0)?;
        let share = (left / (2 * self.threads)).next_multiple_of(CHUNK_ALIGNMENT);
        Some(start + share.clamp(self.chunk_bytes.start, self.chunk_bytes.end).min(left))
    }

    fn claim_chunk(&self) -> Option<Range<usize>> {
        let claim = |start| self.chunk_end(start);
        let start =
            self.claimed_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, claim).ok()?;
        Some(start..self.chunk_end(start)?)
    }

    fn copy_chunks(&self) {
        let tuner = Tuner::of(self.plan.direction(), self.plan.layout());
        while let Some(chunk) = self.claim_chunk() {
            let bytes = chunk.len();
            // SAFETY: the plan checked its pieces' bounds, and keeps their memory alive.
            let copy = |kernel: Kernel| unsafe {
                match &self.layer_order {
                    Some(order) => kernel.copy(order.pieces(chunk)),
                    None => kernel.copy(self.plan.pieces(chunk)),
                }
            };
            match self.kernel {
                Some(kernel) => copy(kernel),
                None => tuner.run(bytes, copy),
            }
            if self.bytes_left.fetch_sub(bytes, Ordering::Release) == bytes {
                self.caller.unpark();
            }
        }
    }
}

impl CopyEngine for HostEngine {
    fn run(&mut self, plan: Plan, _: Option<&Fence>) -> Result<(), GpuError> {
        if !plan.is_on_host() {
            return Err(GpuError::Unusable("a host copy cannot reach GPU memory".into()));
        }
        self.copy(plan);
        Ok(())
    }
}

impl HostEngine {
    pub fn default_threads() -> NonZeroUsize {
        thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(DEFAULT_THREADS_MAX)
    }

    /// `threads` includes the one that calls [`Self::copy`].
    pub fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let helpers = threads.get() - 1;
        let (queue, inbox) = crossbeam_channel::bounded::<Arc<Job>>(2 * helpers);
        for _ in 0..helpers {
            let inbox = inbox.clone();
            (thread::Builder::new().name("kvcache-copy".into()))
                .spawn(move || inbox.iter().for_each(|job| job.copy_chunks()))?;
        }
        Ok(Self { kernel: None, chunk_bytes: CHUNK_BYTES, threads: threads.get(), queue })
    }

    pub fn with_kernel(self, kernel: Kernel) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// Sets a fixed size for the chunks that threads claim.
    pub fn with_chunk_bytes(self, bytes: NonZeroUsize) -> Self {
        Self { chunk_bytes: bytes.get()..bytes.get(), ..self }
    }

    /// Returns once every byte is copied and no thread touches the plan's memory. Panics if any of
    /// that memory is on a GPU.
    pub fn copy(&self, plan: Plan) {
        assert!(plan.is_on_host());
        let bytes = plan.bytes();
        let job = Arc::new(Job {
            layer_order: LayerOrder::of(&plan),
            plan,
            kernel: self.kernel,
            chunk_bytes: self.chunk_bytes.clone(),
            threads: self.threads,
            claimed_bytes: AtomicUsize::new(0),
            bytes_left: AtomicUsize::new(bytes),
            caller: thread::current(),
        });
        for _ in 1..self.threads.min(bytes.div_ceil(self.chunk_bytes.start)) {
            // If the helpers are behind, this thread does their share.
            let _ = self.queue.try_send(Arc::clone(&job));
        }
        job.copy_chunks();
        while job.bytes_left.load(Ordering::Acquire) > 0 {
            thread::park();
        }
    }
}
