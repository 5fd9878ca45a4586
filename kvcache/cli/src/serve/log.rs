//! A log that never makes the serving thread wait, even if nobody reads standard error.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use tracing_appender::non_blocking::NonBlockingBuilder;

use crate::output;

const LINES_MAX: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs `work` with this thread's log lines queued. Lines are dropped while the queue is full.
pub fn queued<T>(work: impl FnOnce() -> T) -> T {
    let queue = NonBlockingBuilder::default().buffered_lines_limit(LINES_MAX);
    let (writer, guard) = queue.thread_name("kvcache-log").finish(io::stderr());
    let result = tracing::dispatcher::with_default(&output::log_to(writer), work);
    // Dropping the guard flushes the queue. If the queue is full, the guard prints to standard
    // output, which is often the same stalled pipe, so another thread takes that risk.
    let (flushing, flushed) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || drop((guard, flushing)));
    let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    result
}
