//! Two pinned buffers, through which pool memory that is not pinned reaches a GPU.
//!
//! The CPU works on one buffer while the GPU works on the other. A driver's own copy from such
//! memory takes one call and one thread for each run, and is several times slower.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use super::{Device, Fence, GpuError};
use crate::{Direction, HostEngine, Layout, Memory, Plan, Span};

pub const BUFFER_BYTES: usize = 8 << 20;
/// About as fast as a PCIe 5 link, and few enough to leave the engine its cores.
const THREADS_MAX: NonZeroUsize = NonZeroUsize::new(4).unwrap();

/// Pool memory, and its range of a plan's stream.
pub type Stretch = (Span, Range<usize>);

#[derive(Debug)]
pub struct Staging {
    pub buffers: [Arc<Memory>; 2],
    host: HostEngine,
}

/// One buffer's worth, on its way.
pub struct Batch {
    pub buffer: Arc<Memory>,
    pub stretches: Vec<Stretch>,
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

    /// Between the stretches and the start of the buffer, where they lie back to back. A load
    /// fills the buffer.
    pub fn copy(
        &self,
        direction: Direction,
        buffer: &Arc<Memory>,
        stretches: &[Stretch],
    ) -> Result<(), GpuError> {
        let spans: Vec<_> = stretches.iter().map(|(span, _)| span.clone()).collect();
        let page = Layout::layered(buffer, 1, crate::spans::len(&spans));
        let page = page.map_err(std::io::Error::other)?.into();
        self.host.copy(Plan::new(direction, page, vec![0], spans).map_err(std::io::Error::other)?);
        Ok(())
    }
}

/// Cuts and groups the stretches so that each group but the last fills a buffer.
pub fn by_buffer(stretches: Vec<Stretch>) -> Vec<Vec<Stretch>> {
    let (mut groups, mut room) = (Vec::<Vec<Stretch>>::new(), 0);
    for (mut span, mut range) in stretches {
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
