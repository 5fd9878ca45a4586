//! The threads on which the remote tier works, so that it never slows the daemon's own thread.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// Calls to a dead file server never return, and must not take ever more threads.
const BLOCKING_THREADS_MAX: usize = 64;

/// A runtime that may be dropped from within another runtime.
pub struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Threads {
    pub fn start(name: &str, count: usize) -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.enable_all().worker_threads(count).thread_name(name);
        builder.max_blocking_threads(BLOCKING_THREADS_MAX);
        Ok(Self(Some(builder.build()?)))
    }

    /// Starts `work` at once. It runs to its end even if the result is not awaited.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = Option<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Option<T>> + Send + 'static,
    {
        let task = self.0.as_ref().map(|runtime| runtime.spawn(work));
        async { task?.await.ok()? }
    }
}
