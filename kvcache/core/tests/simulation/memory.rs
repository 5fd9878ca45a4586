//! Real bytes for the pools, and who may touch each.

use std::collections::HashMap;

use kvcache_core::{Extent, FIRST_HBM_SEGMENT, GpuId};

const POISON: u8 = 0xEE;

#[derive(Clone, Copy, Debug, Default)]
struct Byte {
    value: u8,
    readers: u16,
    written: bool,
}

/// A segment's GPU, if it is in HBM, and its number.
type Segment = (Option<GpuId>, u32);

#[derive(Debug, Default)]
pub struct Memory {
    bytes: Vec<Byte>,
    segments: HashMap<Segment, std::ops::Range<usize>>,
}

impl Memory {
    pub fn add_segment(&mut self, segment: Segment, len: u32) {
        let start = self.bytes.len();
        self.bytes.resize(start + len as usize, Byte::default());
        self.segments.insert(segment, start..self.bytes.len());
    }

    /// The address of each byte of `extents`, as a client on `gpu` maps them.
    pub fn addresses(&self, gpu: Option<GpuId>, extents: &[Extent]) -> Vec<usize> {
        let of = |&Extent { segment, offset, len }: &Extent| {
            let mapped = &self.segments[&(gpu.filter(|_| segment >= FIRST_HBM_SEGMENT), segment)];
            let start = mapped.start + offset as usize;
            assert!(start + len as usize <= mapped.end, "an extent leaves its segment");
            start..start + len as usize
        };
        extents.iter().flat_map(of).collect()
    }

    pub fn lease(&mut self, reads: &[usize], writes: &[usize]) {
        for &at in reads {
            assert!(!self.bytes[at].written, "a load is leased a slot that is being written");
            self.bytes[at].readers += 1;
        }
        for &at in writes {
            let byte = &mut self.bytes[at];
            assert!(!byte.written && byte.readers == 0, "a leased slot is reused");
            // Whatever was here is lost from now on, whether or not the copy takes place.
            (byte.value, byte.written) = (POISON, true);
        }
    }

    pub fn release(&mut self, reads: &[usize], writes: &[usize]) {
        reads.iter().for_each(|&at| self.bytes[at].readers -= 1);
        writes.iter().for_each(|&at| self.bytes[at].written = false);
    }

    pub fn read(&self, at: usize) -> u8 {
        self.bytes[at].value
    }

    pub fn write(&mut self, at: usize, value: u8) {
        self.bytes[at].value = value;
    }
}
