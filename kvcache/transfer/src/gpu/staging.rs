//! Copies unpinned pool memory to or from a GPU through two pinned buffers.
//!
//! The CPU works on one buffer while the GPU works on the other. The driver's own copy from
//! unpinned memory is several times slower, since it takes a call for each run and uses one thread.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use crate::driver::{Device, Fence, GpuError};
use crate::{Direction, HostEngine, Layout, Memory, Plan, Span};

pub const BUFFER_BYTES: usize = 8 << 20;
/// This many threads copy about as fast as a PCIe 5 link, and leave the engine its cores.
const THREADS_MAX: NonZeroUsize = NonZeroUsize::new(4).unwrap();

/// A span of the pool, and the range of a plan's bytes that it holds.
pub type PoolPart = (Span, Range<usize>);

#[derive(Debug)]
pub struct Staging {
    pub buffers: [Arc<Memory>; 2],
    host: HostEngine,
}

/// The contents of one buffer, while the GPU copies them.
pub struct Batch {
    pub buffer: Arc<Memory>,
    pub parts: Vec<PoolPart>,
    /// Reached once the GPU is done with the buffer.
    pub copied: Fence,
}

impl Staging {
    pub fn new(device: &Device) -> Result<Self, GpuError> {
        let buffer = || -> Result<_, GpuError> {
            let memory = Memory::anonymous(BUFFER_BYTES)?;
            memory.pin(device)?;
            Ok(Arc::new(memory))
        };
        let host = HostEngine::new(HostEngine::default_threads().min(THREADS_MAX))?;
        Ok(Self { buffers: [buffer()?, buffer()?], host })
    }

    /// Copies between the `parts` of the pool and the buffer, in which they lie back to back. A
    /// load fills the buffer, and a store empties it.
    pub fn copy(
        &self,
        direction: Direction,
        buffer: &Arc<Memory>,
        parts: &[PoolPart],
    ) -> Result<(), GpuError> {
        let spans: Vec<_> = parts.iter().map(|(span, _)| span.clone()).collect();
        let page = Layout::layered(buffer, 1, crate::spans::len(&spans));
        let page = page.map_err(std::io::Error::other)?.into();
        self.host.copy(Plan::new(direction, page, vec![0], spans).map_err(std::io::Error::other)?);
        Ok(())
    }
}

/// Splits and groups the parts, so that each group but the last fills a buffer.
pub fn group_by_buffer(parts: Vec<PoolPart>) -> Vec<Vec<PoolPart>> {
    let (mut groups, mut room) = (Vec::<Vec<PoolPart>>::new(), 0);
    for (mut span, mut range) in parts {
        while span.len > 0 {
            if room == 0 {
                groups.push(Vec::new());
                room = BUFFER_BYTES;
            }
            let len = span.len.min(room);
            let head = (Span { len, ..span.clone() }, range.start..range.start + len);
            groups.last_mut().into_iter().for_each(|group| group.push(head.clone()));
            (span.offset, span.len) = (span.offset + len, span.len - len);
            (range.start, room) = (range.start + len, room - len);
        }
    }
    groups
}
