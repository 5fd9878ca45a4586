//! Guesses from a small sample how to split a piece, and how much compressing it would save.

use std::ops::Range;

use kvcache_transfer::{Span, spans};

use super::codec::Width;

const SAMPLE_BYTES: usize = 1024;
/// The sample is made of runs of this size, spread evenly over the piece.
const RUN_BYTES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub width: Width,
    /// The share of the bytes that compression would save, from 0 to 1.
    pub saving: f64,
}

pub fn estimate(block: &[Span], piece: Range<usize>) -> Estimate {
    let mut sample = [0; SAMPLE_BYTES];
    let runs = piece.len().min(SAMPLE_BYTES) / RUN_BYTES;
    let sample = &mut sample[..runs * RUN_BYTES];
    for (number, run) in sample.chunks_mut(RUN_BYTES).enumerate() {
        // Rows of KV data are often a power of two long. The shift takes other columns each time.
        let (step, shift) = (piece.len() / RUN_BYTES / runs, number);
        spans::read_at(block, piece.start + (number * step + shift % step) * RUN_BYTES, run);
    }
    let (mut exponents, mut rest) = ([0; SAMPLE_BYTES], [0; SAMPLE_BYTES]);
    let estimates = Width::ALL.map(|width| {
        let exponents = &mut exponents[..sample.len() / width as usize];
        width.split(sample, exponents, &mut rest);
        Estimate { width, saving: (1.0 - entropy(exponents) / 8.0) / f64::from(width as u8) }
    });
    let [first, others @ ..] = estimates;
    others.into_iter().fold(first, |best, next| if next.saving > best.saving { next } else { best })
}

/// In bits per byte. Without a sample, the bytes count as random.
fn entropy(bytes: &[u8]) -> f64 {
    if bytes.is_empty() {
        return 8.0;
    }
    let mut counts = [0u16; 256];
    bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    let repeated = counts.into_iter().filter(|&count| count > 1).map(f32::from);
    let total = bytes.len() as f32;
    f64::from(total.log2() - repeated.map(|count| count * count.log2()).sum::<f32>() / total)
}
