//! Moves blocks between the pool and data files: with io_uring, or else with threads that wait.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use io_uring::{IoUring, opcode, types};
use kvcache_transfer::{Memory, Span};
use slab::Slab;

use super::format::PAGE_BYTES;
use super::segment::SegmentFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct Transfer {
    pub segment: Arc<SegmentFile>,
    pub offset: u64,
    /// For direct I/O these must be aligned.
    pub spans: Vec<Span>,
    /// This is called on the I/O thread, once the spans are no longer in use.
    pub done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

/// Whether direct I/O can use these spans.
pub fn is_aligned(spans: &[Span]) -> bool {
    spans.iter().all(|span| (span.pointer().addr() | span.len).is_multiple_of(PAGE_BYTES))
}

/// Runs transfers in one direction, `depth` at a time. Its threads end when it is dropped.
#[derive(Debug)]
pub struct Queue {
    transfers: Sender<Transfer>,
    pub uses_io_uring: bool,
}

impl Queue {
    pub fn start(direction: Direction, depth: usize, may_use_io_uring: bool) -> io::Result<Self> {
        // The pool's size bounds this queue, since each transfer occupies slots there.
        let (transfers, queued) = crossbeam_channel::unbounded();
        let ring = may_use_io_uring.then(|| open_ring(depth)).flatten();
        let uses_io_uring = ring.is_some();
        let spawn = |work: Box<dyn FnOnce() + Send>| {
            let name = if direction == Direction::Read { "kvcache-read" } else { "kvcache-write" };
            std::thread::Builder::new().name(name.into()).spawn(work)
        };
        if let Some(ring) = ring {
            spawn(Box::new(move || run_ring(ring, direction, depth, &queued)))?;
        } else {
            for queued in vec![queued; depth] {
                spawn(Box::new(move || {
                    for call in queued.iter().map(Call::new) {
                        let result = call.run_blocking(direction);
                        call.finish(result);
                    }
                }))?;
            }
        }
        Ok(Self { transfers, uses_io_uring })
    }

    pub fn submit(&self, transfer: Transfer) {
        if let Err(unsent) = self.transfers.send(transfer) {
            (unsent.0.done)(Err(io::Error::other("the I/O thread has stopped")));
        }
    }
}

/// A transfer as the kernel takes it.
struct Call {
    transfer: Transfer,
    /// These point into the spans, which this struct keeps mapped.
    vectors: Vec<libc::iovec>,
}

impl Call {
    fn new(transfer: Transfer) -> Self {
        let vector =
            |span: &Span| libc::iovec { iov_base: span.pointer().cast(), iov_len: span.len };
        Self { vectors: transfer.spans.iter().map(vector).collect(), transfer }
    }

    fn is_whole(&self, moved: isize) -> bool {
        usize::try_from(moved) == Ok(self.vectors.iter().map(|vector| vector.iov_len).sum())
    }

    fn run_blocking(&self, direction: Direction) -> io::Result<()> {
        let (file, offset) = (self.transfer.segment.data.as_raw_fd(), self.transfer.offset as _);
        let call = if direction == Direction::Read { libc::preadv } else { libc::pwritev };
        loop {
            // SAFETY: the vectors are mapped, and the transfer's owner has those slots to itself.
            let moved =
                unsafe { call(file, self.vectors.as_ptr(), self.vectors.len() as _, offset) };
            let error = match direction {
                _ if self.is_whole(moved) => return Ok(()),
                _ if moved < 0 => io::Error::last_os_error(),
                Direction::Read => io::ErrorKind::UnexpectedEof.into(),
                Direction::Write => {
                    io::Error::other("a write was cut short, so the disk may be full")
                }
            };
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }

    fn finish(self, result: io::Result<()>) {
        let Transfer { spans, done, .. } = self.transfer;
        drop(spans);
        done(result);
    }
}

/// Returns `None` where a seccomp filter, a sysctl or an old kernel does not allow io_uring.
fn open_ring(depth: usize) -> Option<IoUring> {
    let mut ring = IoUring::new(depth.next_power_of_two() as u32).ok()?;
    // SAFETY: this operation refers to no memory.
    unsafe { ring.submission().push(&opcode::Nop::new().build()) }.ok()?;
    ring.submit_and_wait(1).ok()?;
    ring.completion().next()?;
    Some(ring)
}

fn run_ring(mut ring: IoUring, direction: Direction, depth: usize, queued: &Receiver<Transfer>) {
    let (mut running, mut ended) = (Slab::<Call>::new(), Vec::<(Call, i32)>::new());
    loop {
        while running.len() < depth {
            let is_idle = running.is_empty() && ended.is_empty();
            let transfer = match if is_idle { queued.recv().ok() } else { queued.try_recv().ok() } {
                Some(transfer) => transfer,
                None if is_idle => return,
                None => break,
            };
            let call = Call::new(transfer);
            let (file, offset) =
                (types::Fd(call.transfer.segment.data.as_raw_fd()), call.transfer.offset);
            let (vectors, count) = (call.vectors.as_ptr(), call.vectors.len() as u32);
            let operation = match direction {
                Direction::Read => opcode::Readv::new(file, vectors, count).offset(offset).build(),
                Direction::Write => {
                    opcode::Writev::new(file, vectors, count).offset(offset).build()
                }
            };
            let id = running.insert(call);
            // SAFETY: `running` keeps the file, the vectors and their memory until the completion.
            if unsafe { ring.submission().push(&operation.user_data(id as u64)) }.is_err() {
                ended.push((running.remove(id), -libc::EAGAIN));
            }
        }
        // Submitting before the finished transfers are checksummed keeps the disk busy.
        let wanted = usize::from(ended.is_empty());
        if ring.submit_and_wait(wanted).is_err() {
            // The kernel may still use the buffers, so giving up is not safe.
            std::thread::sleep(Duration::from_millis(1));
        }
        for (call, moved) in ended.drain(..) {
            // Repeating a failed transfer as a plain system call succeeds, or gives the real cause.
            let result =
                if call.is_whole(moved as isize) { Ok(()) } else { call.run_blocking(direction) };
            call.finish(result);
        }
        let completions = ring.completion();
        ended.extend(
            completions.map(|end| (running.remove(end.user_data() as usize), end.result())),
        );
    }
}

/// Writes one page to a file that was opened for direct I/O.
pub fn probe_direct(file: &File) -> io::Result<()> {
    let page = Span { memory: Memory::anonymous(PAGE_BYTES)?.into(), offset: 0, len: PAGE_BYTES };
    // SAFETY: the page is mapped, and is only read.
    match unsafe { libc::pwrite(file.as_raw_fd(), page.pointer().cast(), page.len, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
