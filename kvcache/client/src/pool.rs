//! This process's mapping of the daemon's pool.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use kvcache_proto::v1;
use kvcache_transfer::{Memory, Span};
use parking_lot::{Condvar, Mutex};

use crate::Error;
use crate::session::CALL_TIMEOUT;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    segments: Mutex<Vec<Arc<Memory>>>,
    grown: Condvar,
}

impl Pool {
    /// Maps the next segment. Its page tables are filled in the background.
    pub fn add(&self, file: &OwnedFd) -> Result<(), Error> {
        let segment =
            Memory::map_segment(file.as_fd()).map_err(|error| Error::Map(error.to_string()))?;
        let segment = Arc::new(segment);
        let wanted = Arc::downgrade(&segment);
        tokio::task::spawn_blocking(move || wanted.upgrade().map(|segment| segment.prefault()));
        self.segments.lock().push(segment);
        self.grown.notify_all();
        Ok(())
    }

    pub fn resolve(&self, extents: &[v1::Extent]) -> Result<Vec<Span>, Error> {
        let needed = extents.iter().map(|extent| extent.segment as usize + 1).max().unwrap_or(0);
        let mut segments = self.segments.lock();
        // A lease can overtake the descriptor of a segment that has only just been added.
        self.grown.wait_while_for(&mut segments, |segments| segments.len() < needed, CALL_TIMEOUT);
        let span = |extent: &v1::Extent| {
            let memory = Arc::clone(segments.get(extent.segment as usize).ok_or(Error::Timeout)?);
            Ok(Span { memory, offset: extent.offset as usize, len: extent.length as usize })
        };
        extents.iter().map(span).collect()
    }
}
