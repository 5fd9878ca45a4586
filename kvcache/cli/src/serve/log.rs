//! A log that never makes the serving thread wait, even if nobody reads standard error.
//!
//! Not `tracing-appender`, which on a stalled log prints to standard output as it shuts down. That
//! is often the same pipe.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use crate::output;

const LINES_MAX: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct Queue(SyncSender<Vec<u8>>);

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `work` with this thread's log written by another, which drops what it cannot keep up with.
pub fn queued<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let (queue, lines) = mpsc::sync_channel::<Vec<u8>>(LINES_MAX);
    let (writing, written) = mpsc::channel::<()>();
    std::thread::Builder::new().name("kvcache-log".into()).spawn(move || {
        lines.iter().for_each(|line| drop(io::stderr().write_all(&line)));
        drop(writing);
    })?;
    let result = tracing::dispatcher::with_default(&output::log_to(Arc::new(Queue(queue))), work);
    let _ = written.recv_timeout(FLUSH_TIMEOUT);
    Ok(result)
}
