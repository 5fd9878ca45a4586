//! Treats several spans of host memory as one stream of bytes. Each function panics if a span is
//! out of range or on a GPU, or if the two sides of a copy differ in length.

use std::hash::Hasher;
use std::ops::Range;

use twox_hash::XxHash3_64;

use crate::kernel::Kernel;
use crate::plan::Piece;
use crate::{Memory, Span};

pub fn len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// The XXH3-64 of the bytes. The caller must keep them from changing, as a lease does.
pub fn checksum(spans: &[Span], seed: u64) -> u64 {
    // SAFETY: `pointer` checked the range, and the span keeps it mapped. The hash only reads, and
    // derives no branch or address from the bytes, so a client that wrote them now against the
    // rules would cause only a wrong checksum.
    let bytes = |span: &Span| unsafe { std::slice::from_raw_parts(span.pointer(), span.len) };
    if let [whole] = spans {
        return XxHash3_64::oneshot_with_seed(seed, bytes(whole));
    }
    let mut hasher = XxHash3_64::with_seed(seed);
    spans.iter().for_each(|span| hasher.write(bytes(span)));
    hasher.finish()
}

/// Appends the bytes to `into`.
pub fn gather(spans: &[Span], into: &mut Vec<u8>) {
    into.reserve(len(spans));
    for span in spans {
        // SAFETY: `pointer` checked the source, and the copy fills the room that was reserved.
        unsafe {
            span.pointer().copy_to_nonoverlapping(into.as_mut_ptr().add(into.len()), span.len);
            into.set_len(into.len() + span.len);
        }
    }
}

/// Fills the spans. It bypasses the CPU's cache, since this thread will not read them.
pub fn scatter(mut bytes: &[u8], spans: &[Span]) {
    assert_eq!(bytes.len(), len(spans));
    let pieces = spans.iter().map(|span| {
        let (own, rest) = bytes.split_at(span.len);
        bytes = rest;
        Piece { source: own.as_ptr() as usize, target: span.pointer() as usize, len: span.len }
    });
    // SAFETY: each source is a slice, and `pointer` checked each target.
    unsafe { Kernel::in_order().copy(pieces) };
}

/// Fills `into` from the stream, starting at `start`.
pub fn read_at(spans: &[Span], start: usize, into: &mut [u8]) {
    for_each_part(spans, start, into.len(), |memory, at, part| memory.read(at, &mut into[part]));
}

/// Overwrites part of the stream, starting at `start`.
pub fn write_at(spans: &[Span], start: usize, bytes: &[u8]) {
    for_each_part(spans, start, bytes.len(), |memory, at, part| memory.write(at, &bytes[part]));
}

/// Gives `visit` the memory and offset of each part of a range, and its place within that range.
fn for_each_part(
    spans: &[Span],
    mut start: usize,
    len: usize,
    mut visit: impl FnMut(&Memory, usize, Range<usize>),
) {
    let mut done = 0;
    for span in spans {
        let count = span.len.saturating_sub(start).min(len - done);
        if count > 0 {
            visit(&span.memory, span.offset + start, done..done + count);
        }
        (start, done) = (start.saturating_sub(span.len), done + count);
    }
    assert_eq!(done, len);
}

pub fn copy(from: &[Span], to: &[Span]) {
    assert_eq!(len(from), len(to));
    let (mut targets, mut target, mut room) = (to.iter(), std::ptr::null_mut(), 0);
    for span in from {
        let (mut source, mut left) = (span.pointer(), span.len);
        while left > 0 {
            if room == 0
                && let Some(next) = targets.next()
            {
                (target, room) = (next.pointer(), next.len);
            }
            let count = left.min(room);
            // SAFETY: `pointer` checked both ranges, and `count` is within what is left of each.
            unsafe {
                source.copy_to(target, count);
                (source, target) = (source.add(count), target.add(count));
            }
            (left, room) = (left - count, room - count);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn cut(lens: &[usize]) -> Vec<Span> {
        let memory = Arc::new(Memory::anonymous(1 << 16).unwrap());
        let span = |(turn, &len)| Span { memory: memory.clone(), offset: turn * 9000, len };
        lens.iter().enumerate().map(span).collect()
    }

    #[test]
    fn how_a_stream_is_cut_changes_neither_its_bytes_nor_its_checksum() {
        let bytes: Vec<u8> = (0..5000u32).map(|at| (at * 7 % 251) as u8).collect();
        let (first, second) = (cut(&[1, 4000, 999]), cut(&[2500, 64, 2436]));
        scatter(&bytes, &first);
        copy(&first, &second);
        let mut gathered = vec![9];
        gather(&second, &mut gathered);
        assert_eq!(gathered[1..], bytes);
        assert_eq!(checksum(&second, 5), XxHash3_64::oneshot_with_seed(5, &bytes));
    }
}
