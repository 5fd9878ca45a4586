//! Copies between host memory and the pool on a few threads.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};

use crossbeam_channel::Sender;

use crate::by_layer::ByLayer;
use crate::gpu::{Fence, GpuError};
use crate::{CopyEngine, Kernel, Plan, Tuner};

/// Threads take large chunks, since each starts with cold prefetchers, and smaller ones towards
/// the end, so that they finish together.
const CHUNK_BYTES: Range<usize> = 256 << 10..2 << 20;
const CHUNK_ALIGNMENT: usize = 16 << 10;
/// A few cores use up a socket's memory bandwidth; more would only take cores from the engine.
const DEFAULT_THREADS_MAX: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Debug)]
pub struct HostEngine {
    /// Without one, each copy takes the kernel that was measured to be fastest for it.
    kernel: Option<Kernel>,
    chunk_bytes: Range<usize>,
    threads: usize,
    queue: Sender<Arc<Work>>,
}

#[derive(Debug)]
struct Work {
    plan: Plan,
    by_layer: Option<ByLayer>,
    kernel: Option<Kernel>,
    chunk_bytes: Range<usize>,
    threads: usize,
    claimed_bytes: AtomicUsize,
    bytes_left: AtomicUsize,
    caller: Thread,
}

impl Work {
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
                match &self.by_layer {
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
        let (queue, inbox) = crossbeam_channel::bounded::<Arc<Work>>(2 * helpers);
        for _ in 0..helpers {
            let inbox = inbox.clone();
            (thread::Builder::new().name("kvcache-copy".into()))
                .spawn(move || inbox.iter().for_each(|work| work.copy_chunks()))?;
        }
        Ok(Self { kernel: None, chunk_bytes: CHUNK_BYTES, threads: threads.get(), queue })
    }

    pub fn with_kernel(self, kernel: Kernel) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// Fixes how much a thread takes at a time.
    pub fn with_chunk_bytes(self, bytes: NonZeroUsize) -> Self {
        Self { chunk_bytes: bytes.get()..bytes.get(), ..self }
    }

    /// Returns once every byte is in place and no thread touches the plan's memory.
    /// Panics if any of that is a GPU's.
    pub fn copy(&self, plan: Plan) {
        assert!(plan.is_on_host());
        let bytes = plan.bytes();
        let work = Arc::new(Work {
            by_layer: ByLayer::of(&plan),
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
            let _ = self.queue.try_send(Arc::clone(&work));
        }
        work.copy_chunks();
        while work.bytes_left.load(Ordering::Acquire) > 0 {
            thread::park();
        }
    }
}
