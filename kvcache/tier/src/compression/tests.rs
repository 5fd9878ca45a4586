use std::sync::Arc;
use std::time::Duration;

use kvcache_transfer::Memory;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::codec::Width;
use super::*;
use crate::remote::value::{decode, encode};

/// Numbers of this width whose spread is close to a normal one, as in a model's KV.
fn numbers(random: &mut StdRng, width: Width, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let number: f32 = (0..3).map(|_| random.random_range(-1.0..1.0f32)).sum();
        let [low, middle, high, top] = number.to_le_bytes();
        match width {
            Width::One => bytes.push(top & 0x80 | (number.to_bits() >> 20) as u8 & 0x7f),
            Width::Two => bytes.extend([high, top]),
            Width::Four => bytes.extend([low ^ random.random::<u8>(), middle, high, top]),
        }
    }
    bytes.truncate(len);
    bytes
}

fn noise(random: &mut StdRng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes[..]);
    bytes
}

/// Two spans that hold the bytes, and meet at `cut`.
fn block(bytes: &[u8], cut: usize) -> Vec<Span> {
    let memory = Arc::new(Memory::anonymous(bytes.len() + 3).unwrap());
    let span = |(offset, len)| Span { memory: memory.clone(), offset, len };
    let block = Vec::from([(0, cut), (cut + 3, bytes.len() - cut)].map(span));
    spans::scatter(bytes, &block);
    block
}

fn compress(compressor: &Compressor, bytes: &[u8]) -> Option<Vec<u8>> {
    let mut stored = Vec::new();
    compressor.compress(&block(bytes, bytes.len() / 3), &mut stored).then_some(stored)
}

fn decompress(compressor: &Compressor, stored: &[u8], len: usize) -> Option<Vec<u8>> {
    let (block, mut bytes) = (block(&vec![0xAA; len], len / 2), Vec::new());
    compressor.decompress(stored, &block).then(|| spans::gather(&block, &mut bytes))?;
    Some(bytes)
}

#[test]
fn every_width_restores_any_bytes_of_any_length() {
    let (mut random, mut compressed) = (StdRng::seed_from_u64(1), 0);
    let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
    for turn in 0..300 {
        let len = if turn < 70 { turn } else { random.random_range(70..5000) };
        let mut bytes = numbers(&mut random, Width::ALL[turn % 3], len);
        let start = random.random_range(0..=len);
        bytes[start..].copy_from_slice(&noise(&mut random, len - start));
        for width in Width::ALL {
            let (mut stored, mut restored) = (Vec::new(), vec![0; len]);
            encoder.encode(&bytes, Some(width), &mut stored);
            compressed += usize::from(stored[0] == width as u8);
            let mut rest = &stored[..];
            assert_eq!(decoder.decode(&mut rest, &mut restored), Some(()));
            assert!(restored == bytes && rest.is_empty(), "{len} bytes as {width:?}");
        }
    }
    assert!(compressed > 300, "{compressed}");
}

#[test]
fn every_bit_pattern_of_bf16_fp16_and_fp8_is_kept_with_nans_and_infinities() {
    let (mut random, compressor) = (StdRng::seed_from_u64(2), Compressor::new(Mode::On));
    for width in Width::ALL {
        let mut bytes = numbers(&mut random, width, 2 * PIECE_BYTES + 1);
        for (pattern, place) in (0..=u16::MAX).zip(bytes.chunks_mut(8)) {
            place[2..4].copy_from_slice(&pattern.to_le_bytes());
        }
        // Zeros after the patterns make sure that the block shrinks at every width.
        bytes.resize(3 * PIECE_BYTES + 7, 0);
        let stored = compress(&compressor, &bytes).unwrap();
        assert!(decompress(&compressor, &stored, bytes.len()) == Some(bytes), "{width:?}");
    }
}

#[test]
fn the_width_is_chosen_from_the_data() {
    let (mut random, compressor) = (StdRng::seed_from_u64(3), Compressor::new(Mode::On));
    for (width, ratio_min) in [(Width::One, 1.15), (Width::Two, 1.45), (Width::Four, 1.18)] {
        let bytes = numbers(&mut random, width, 32 << 10);
        let stored = compress(&compressor, &bytes).unwrap();
        let ratio = bytes.len() as f64 / stored.len() as f64;
        assert!(stored[0] == width as u8 && ratio > ratio_min, "{width:?}: {}, {ratio}", stored[0]);
    }
}

#[test]
fn random_bytes_are_declined_from_a_sample_and_count_as_stored_whole() {
    let (mut random, compressor) = (StdRng::seed_from_u64(4), Compressor::new(Mode::On));
    for len in [1, 31, 4096, 10_016, 32 << 10, PIECE_BYTES] {
        let bytes = noise(&mut random, len);
        assert_eq!(compress(&compressor, &bytes), None);
        assert!(len < 4096 || estimate(&block(&bytes, 0), 0..len).saving < policy::SAVING_MIN);
    }
    assert_eq!(compressor.totals().ratio(), Some(1.0));
}

#[test]
fn a_piece_that_does_not_shrink_stays_raw_inside_a_block_that_does() {
    let (mut random, compressor) = (StdRng::seed_from_u64(5), Compressor::new(Mode::On));
    let bytes = [noise(&mut random, PIECE_BYTES), vec![0; PIECE_BYTES], vec![7]].concat();
    let stored = compress(&compressor, &bytes).unwrap();
    assert!(stored[1..].starts_with(&bytes[..PIECE_BYTES]));
    assert!(decompress(&compressor, &stored, bytes.len()) == Some(bytes));
}

#[test]
fn a_damaged_value_is_refused_or_still_gives_the_exact_bytes() {
    let (mut random, compressor) = (StdRng::seed_from_u64(6), Compressor::new(Mode::On));
    let bytes = numbers(&mut random, Width::Two, 2001);
    let (value, target) = (encode(&block(&bytes, 9), 7, &compressor), block(&[0; 2001], 500));
    assert!(value.len() < bytes.len() && decode(&value, &target, 7, &compressor));
    assert!(!decode(&value, &target, 8, &compressor));
    assert!(!decode(&[&value[..], &[0]].concat(), &target, 7, &compressor));
    let mut harmless = 0;
    for at in 0..value.len() {
        assert!(!decode(&value[..at], &target, 7, &compressor));
        let mut damaged = value.to_vec();
        damaged[at] ^= random.random_range(1..=u8::MAX);
        if decode(&damaged, &target, 7, &compressor) {
            let mut restored = Vec::new();
            spans::gather(&target, &mut restored);
            assert!(restored == bytes);
            harmless += 1;
        }
    }
    // A zstd frame has a few bits that mean nothing.
    assert!(harmless < 4, "{harmless}");
}

/// Never regenerate these files: they stand for what users have in their stores.
#[test]
fn the_values_that_the_first_compressed_format_wrote_still_decode() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compressed-values");
    let compressor = Compressor::new(Mode::Off);
    // Each file's name has the block's length. Its checksum vouches for the bytes.
    for (name, len) in [("fp8", 4001), ("bf16", 4001), ("float32", 4003), ("two-pieces", 262_244)] {
        let value = std::fs::read(folder.join(format!("{name}-{len}.bin"))).unwrap();
        assert!(value.len() < len && decode(&value, &block(&vec![1; len], 5), 7, &compressor));
    }
}

#[test]
fn auto_compresses_only_for_a_medium_that_is_slow_beside_the_codec() {
    let bytes = numbers(&mut StdRng::seed_from_u64(7), Width::Two, 32 << 10);
    let (slow, fast) = (Duration::from_secs(100), Duration::from_micros(1));
    for (mode, writes, reads, expected) in [
        (Mode::Auto, None, None, false),
        (Mode::Auto, Some(slow), None, true),
        (Mode::Auto, Some(fast), None, false),
        (Mode::Auto, None, Some(slow), true),
        (Mode::Auto, Some(slow), Some(fast), false),
        (Mode::Off, Some(slow), Some(slow), false),
        (Mode::On, Some(fast), Some(fast), true),
    ] {
        let compressor = Compressor::new(mode);
        for _ in 0..policy::WRITE_MEASUREMENTS_MIN {
            assert_eq!(compressor.is_active(bytes.len()), mode == Mode::On);
            writes.inspect(|&time| compressor.policy.writes.record(8 << 20, time));
        }
        reads.inspect(|&time| compressor.policy.reads.record(8 << 20, time));
        assert_eq!(
            compress(&compressor, &bytes).is_some(),
            expected,
            "{mode} {writes:?} {reads:?}"
        );
    }
}

#[test]
fn no_more_threads_use_the_codec_at_once_than_it_has_coders() {
    let (coders, running) = (Coders::<Decoder>::new(2), Mutex::new((0, 0)));
    let work = |_: &mut Decoder, _: &mut [u8]| {
        let mut counts = running.lock();
        *counts = (counts.0 + 1, counts.1.max(counts.0 + 1));
        parking_lot::MutexGuard::unlocked(&mut counts, || {
            std::thread::sleep(Duration::from_millis(5));
        });
        counts.0 -= 1;
        Some(())
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| coders.with(1, work)))));
    assert!(running.lock().1 <= 2);
}
