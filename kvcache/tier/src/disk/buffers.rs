//! Aligned memory for blocks that cannot move straight between the pool and the disk: compressed
//! ones, and those that direct I/O cannot reach. It is reused, since mapping and faulting in new
//! memory for each block takes longer than reading the block.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use kvcache_core::{Extent, Holes};
use kvcache_transfer::{Memory, Span};
use parking_lot::Mutex;

use super::format::PAGE_BYTES;

/// Reads keep their buffers within this size, and so do writes. A larger block goes alone.
pub const BUFFERED_BYTES_MAX: usize = 32 << 20;

#[derive(Debug)]
pub struct Buffers {
    /// Its pages cost nothing until they are first used.
    arena: Arc<Memory>,
    free: Arc<Mutex<Holes>>,
}

pub struct Buffer {
    /// The part that holds the block, without the padding after it.
    pub contents: Span,
    /// This is `None` for a buffer that has a mapping of its own.
    home: Option<(Arc<Mutex<Holes>>, Extent)>,
}

impl Buffers {
    pub fn new() -> io::Result<Self> {
        let mut free = Holes::default();
        free.insert(Extent { segment: 0, offset: 0, len: BUFFERED_BYTES_MAX as u32 });
        let arena = Memory::anonymous(BUFFERED_BYTES_MAX)?.into();
        Ok(Self { arena, free: Arc::new(free.into()) })
    }

    pub fn room_for(len: usize) -> usize {
        len.next_multiple_of(PAGE_BYTES)
    }

    /// The buffer's padding is zeroed, and its contents are whatever it last held.
    pub fn take(&self, len: usize) -> io::Result<Buffer> {
        let room = Self::room_for(len);
        let extent = u32::try_from(room).ok().and_then(|room| self.free.lock().take(room));
        let (memory, offset) = match extent {
            Some(extent) => (Arc::clone(&self.arena), extent.offset as usize),
            None => (Memory::anonymous(room)?.into(), 0),
        };
        memory.write(offset + len, &[0; PAGE_BYTES][..room - len]);
        let home = extent.map(|extent| (Arc::clone(&self.free), extent));
        Ok(Buffer { contents: Span { memory, offset, len }, home })
    }
}

impl Buffer {
    /// The contents with their padding, for a transfer. It must end before the buffer's next use.
    pub fn pages(&self) -> Span {
        Span { len: Buffers::room_for(self.contents.len), ..self.contents.clone() }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `pointer` checked the range, and the span keeps it mapped. The memory is private
        // to this buffer, and its owner reads it only once its transfer has ended.
        unsafe { std::slice::from_raw_parts(self.contents.pointer(), self.contents.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((free, extent)) = &self.home {
            free.lock().insert(*extent);
        }
    }
}
