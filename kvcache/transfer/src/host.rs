//! Copies between host memory and the pool on a few threads.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};

use crossbeam_channel::Sender;

use crate::{Kernel, Plan};

/// Threads take this much at a time, so one that is descheduled holds little back.
const CHUNK_BYTES: usize = 512 << 10;
/// A few cores use up a socket's memory bandwidth; more would only take cores from the engine.
const DEFAULT_THREADS_MAX: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Debug)]
pub struct HostEngine {
    kernel: Kernel,
    chunk_bytes: usize,
    helpers: usize,
    queue: Sender<Arc<Work>>,
}

#[derive(Debug)]
struct Work {
    plan: Plan,
    kernel: Kernel,
    chunk_bytes: usize,
    next_chunk: AtomicUsize,
    chunks_left: AtomicUsize,
    caller: Thread,
}

impl Work {
    fn copy_chunks(&self) {
        loop {
            let start = self.next_chunk.fetch_add(1, Ordering::Relaxed) * self.chunk_bytes;
            if start >= self.plan.bytes() {
                return;
            }
            // SAFETY: the plan checked its pieces' bounds, and keeps their memory alive.
            unsafe { self.kernel.copy(self.plan.pieces(start..start + self.chunk_bytes)) };
            if self.chunks_left.fetch_sub(1, Ordering::Release) == 1 {
                self.caller.unpark();
            }
        }
    }
}

impl HostEngine {
    pub fn default_threads() -> NonZeroUsize {
        thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(DEFAULT_THREADS_MAX)
    }

    /// `threads` includes the one that calls [`Self::copy`].
    pub fn new(kernel: Kernel, threads: NonZeroUsize) -> io::Result<Self> {
        let helpers = threads.get() - 1;
        let (queue, inbox) = crossbeam_channel::bounded::<Arc<Work>>(2 * helpers);
        for _ in 0..helpers {
            let inbox = inbox.clone();
            (thread::Builder::new().name("kvcache-copy".into()))
                .spawn(move || inbox.iter().for_each(|work| work.copy_chunks()))?;
        }
        Ok(Self { kernel, chunk_bytes: CHUNK_BYTES, helpers, queue })
    }

    /// Sets how much a thread takes at a time.
    pub fn with_chunk_bytes(self, bytes: NonZeroUsize) -> Self {
        Self { chunk_bytes: bytes.get().min(usize::MAX >> 16), ..self }
    }

    /// Returns once every byte is in place and no thread touches the plan's memory.
    pub fn copy(&self, plan: Plan) {
        let chunks = plan.bytes().div_ceil(self.chunk_bytes);
        let work = Arc::new(Work {
            plan,
            kernel: self.kernel,
            chunk_bytes: self.chunk_bytes,
            next_chunk: AtomicUsize::new(0),
            chunks_left: AtomicUsize::new(chunks),
            caller: thread::current(),
        });
        for _ in 0..self.helpers.min(chunks.saturating_sub(1)) {
            // If the helpers are behind, this thread does their share.
            let _ = self.queue.try_send(Arc::clone(&work));
        }
        work.copy_chunks();
        while work.chunks_left.load(Ordering::Acquire) > 0 {
            thread::park();
        }
    }
}
