//! Puts blocks into the form in which they go to the disk.

use std::io;

use kvcache_transfer::spans;

use super::buffers::{Buffer, Buffers};
use super::io::is_aligned;
use crate::compression::{self, Compressor};
use crate::tier::Block;

pub struct Prepared<'a> {
    pub block: &'a Block,
    pub compressed: Option<Buffer>,
}

/// Compresses the new blocks on several threads. A block stays raw unless that saves a page.
pub fn prepare<'a>(
    blocks: &'a [Block],
    compressor: Option<&Compressor>,
    buffers: &Buffers,
    is_new: impl Fn(&Block) -> bool + Sync,
) -> Vec<Prepared<'a>> {
    let mut all: Vec<_> = blocks.iter().map(|block| Prepared { block, compressed: None }).collect();
    let Some(compressor) = compressor else { return all };
    let compress = |share: &mut [Prepared]| {
        let mut bytes = Vec::new();
        for Prepared { block, compressed } in share.iter_mut().filter(|own| is_new(own.block)) {
            bytes.clear();
            if compressor.compress(&block.spans, &mut bytes)
                && Buffers::room_for(bytes.len()) < spans::len(&block.spans)
                && let Ok(buffer) = buffers.take(bytes.len())
            {
                spans::scatter(&bytes, std::slice::from_ref(&buffer.contents));
                *compressed = Some(buffer);
            }
        }
    };
    std::thread::scope(|scope| {
        let mut shares = all.chunks_mut(blocks.len().div_ceil(compression::encoding_threads()));
        let own = shares.next();
        // If no thread can be started, its share stays raw.
        shares.for_each(|share| {
            drop(std::thread::Builder::new().spawn_scoped(scope, || compress(share)));
        });
        own.map(compress);
    });
    all
}

impl Prepared<'_> {
    pub fn stored_bytes(&self) -> u32 {
        let raw = || spans::len(&self.block.spans);
        self.compressed.as_ref().map_or_else(raw, |buffer| buffer.contents.len) as u32
    }

    /// The buffer to write, or `None` if the block can be written straight from the pool.
    pub fn into_buffer(self, is_direct: bool, buffers: &Buffers) -> io::Result<Option<Buffer>> {
        let raw = &self.block.spans;
        if self.compressed.is_some() || !is_direct || is_aligned(raw) {
            return Ok(self.compressed);
        }
        let buffer = buffers.take(spans::len(raw))?;
        spans::copy(raw, std::slice::from_ref(&buffer.contents));
        Ok(Some(buffer))
    }
}
