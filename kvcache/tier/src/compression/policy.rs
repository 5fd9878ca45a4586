//! Decides how much a block must shrink to be worth compressing.
//!
//! Loading a compressed block saves `saving / medium_speed` seconds for each byte, and costs
//! `1 / decode_speed`. The rule does not count on the two overlapping, since a store on the same
//! host uses the same cores.

use std::sync::LazyLock;
use std::time::Instant;

use super::codec::{Decoder, Encoder, PIECE_BYTES, Width};
use super::meter::Meter;
use super::mode::Mode;

/// A smaller saving is not worth the CPU in any mode. A sample of random bytes stays below it.
pub const SAVING_MIN: f64 = 1.0 / 16.0;
/// The time saved must be this many times the cost, since part of a read's time is spent for each
/// request and does not shrink with the bytes.
const MARGIN: f64 = 2.0;
/// Until reads have been measured, they are taken to be this many times as fast as writes.
const READS_OVER_WRITES: f64 = 4.0;
/// The first writes to a new file can be very slow, so writes count only after this many windows.
pub const WRITE_MEASUREMENTS_MIN: usize = 4;
/// The disk tier's buffers hold no more than this of the blocks that are being decoded.
const DECODING_BYTES_MAX: usize = 32 << 20;
const TIMED_RUNS: usize = 5;

/// How many raw bytes one core restores in a second.
static DECODE_SPEED: LazyLock<f64> = LazyLock::new(measure_decode_speed);

#[derive(Debug)]
pub struct Policy {
    mode: Mode,
    threads: usize,
    pub reads: Meter,
    pub writes: Meter,
}

impl Policy {
    pub fn new(mode: Mode, threads: usize) -> Self {
        Self { mode, threads, reads: Meter::default(), writes: Meter::default() }
    }

    /// The share of its bytes that a block must lose. `None` means that no block is compressed.
    pub fn saving_min(&self, block_bytes: usize) -> Option<f64> {
        match self.mode {
            Mode::Off => None,
            Mode::On => Some(SAVING_MIN),
            Mode::Auto => {
                let is_settled = self.writes.measurements() >= WRITE_MEASUREMENTS_MIN;
                let writes = self.writes.speed().filter(|_| is_settled);
                let medium = medium_speed(self.reads.speed(), writes)?;
                break_even(medium, *DECODE_SPEED * self.threads_for(block_bytes) as f64)
            }
        }
    }

    /// One thread decodes a whole block, so few threads share the work of large ones.
    fn threads_for(&self, block_bytes: usize) -> usize {
        (DECODING_BYTES_MAX / block_bytes.max(1)).clamp(1, self.threads)
    }
}

/// Writes count even after reads have been measured, since small reads understate a medium.
fn medium_speed(reads: Option<f64>, writes: Option<f64>) -> Option<f64> {
    match reads {
        Some(reads) => Some(reads.max(writes.unwrap_or(0.0))),
        None => writes.map(|writes| writes * READS_OVER_WRITES),
    }
}

/// KV data never shrinks by half, so past that point blocks are not even sampled.
fn break_even(medium_speed: f64, decode_speed: f64) -> Option<f64> {
    Some(SAVING_MIN.max(MARGIN * medium_speed / decode_speed)).filter(|&saving| saving < 0.5)
}

/// Times the decoder on bf16 numbers whose exponents are spread like those of a model's KV.
fn measure_decode_speed() -> f64 {
    let mut random = fastrand::Rng::with_seed(0);
    let number = |_| ((random.f32() - random.f32()).to_bits() >> 16) as u16;
    let mut piece: Vec<_> = (0..PIECE_BYTES / 2).map(number).flat_map(u16::to_le_bytes).collect();
    let (mut stored, mut decoder) = (Vec::new(), Decoder::default());
    Encoder::default().encode(&piece, Some(Width::Two), &mut stored);
    let speeds = (0..TIMED_RUNS).filter_map(|_| {
        let started = Instant::now();
        decoder.decode(&mut &stored[..], &mut piece)?;
        Some(PIECE_BYTES as f64 / started.elapsed().as_secs_f64())
    });
    speeds.fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn blocks_too_large_to_be_decoded_in_parallel_need_a_slower_medium() {
        let policy = Policy::new(Mode::Auto, 8);
        for _ in 0..WRITE_MEASUREMENTS_MIN {
            policy.reads.record(1 << 30, Duration::from_secs_f64((1 << 30) as f64 / *DECODE_SPEED));
        }
        assert!(policy.saving_min(1 << 20).is_some());
        assert_eq!(policy.saving_min(24 << 20), None);
    }
}
