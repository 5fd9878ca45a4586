//! Copies with non-temporal stores.
//!
//! They skip the read that an ordinary store makes of its target, a third of a copy's memory
//! traffic, and leave the engine's working set in the CPU's caches.

use std::arch::x86_64::{
    __m256i, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256,
    _mm256_stream_si256,
};

use crate::plan::Piece;

const LINE: usize = 64;
const TILE_BYTES: usize = 4096;

pub const INTO_L1: i32 = _MM_HINT_T0;
/// L2 can have far more reads outstanding than L1.
pub const INTO_L2: i32 = _MM_HINT_T1;

/// Front to back.
///
/// # Safety
/// Each piece's source must be readable and its target writable.
#[target_feature(enable = "avx2")]
pub unsafe fn copy_in_order(pieces: impl Iterator<Item = Piece>) {
    const PREFETCH_AHEAD: usize = 1024;
    for piece in pieces {
        // SAFETY: the caller vouches for the piece.
        let lines = unsafe { copy_ragged_ends(piece) };
        for line in 0..lines.len / LINE {
            let at = line * LINE;
            _mm_prefetch::<INTO_L1>((lines.source + at + PREFETCH_AHEAD) as *const i8);
            // SAFETY: `lines` is whole aligned lines of the piece.
            unsafe { copy_line(lines, at) };
        }
    }
    // Non-temporal stores are not ordered with the store that reports them done.
    _mm_sfence();
}

/// Scattered pages stall one stream of reads at each jump, and several streams hide those stalls.
/// Each copies `TURN` bytes in its turn, and prefetches `AHEAD` bytes on, across its jumps too.
pub struct Streams<const STREAMS: usize, const TURN: usize, const AHEAD: usize, const INTO: i32>;

impl<const STREAMS: usize, const TURN: usize, const AHEAD: usize, const INTO: i32>
    Streams<STREAMS, TURN, AHEAD, INTO>
{
    /// The streams lie `1 << apart_bits` tiles apart, or less in a short copy.
    ///
    /// # Safety
    /// The CPU must have AVX2, each piece's source must be readable and its target writable.
    pub unsafe fn copy(pieces: impl Iterator<Item = Piece>, apart_bits: u32) {
        let mut tiles = Vec::with_capacity(1024);
        for piece in pieces {
            // SAFETY: the caller vouches for the piece.
            let lines = unsafe { copy_ragged_ends(piece) };
            let mut at = 0;
            while at < lines.len {
                tiles.push(lines.part(at, TILE_BYTES));
                at += TILE_BYTES;
            }
        }
        if let Some(&last) = tiles.last() {
            // A stream that is left without tiles would hide no stall.
            let apart_bits = apart_bits.min(tiles.len().div_ceil(STREAMS).ilog2());
            tiles.resize(tiles.len().next_multiple_of(STREAMS << apart_bits), last.part(0, 0));
            // SAFETY: each tile is whole aligned lines of a piece.
            unsafe { Self::copy_tiles(&tiles, apart_bits) };
        }
    }

    /// Plain loops only: iterator adapters are not inlined into a function with a target feature.
    ///
    /// # Safety
    /// Each tile must be whole lines that are readable, and writable at an aligned target.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_tiles(tiles: &[Piece], apart_bits: u32) {
        for row in 0..tiles.len() / STREAMS {
            let now = Self::row(tiles, row, apart_bits);
            let next = Self::row(tiles, row + 1, apart_bits);
            let (later, mut longest) = (Self::row(tiles, row + 2, apart_bits), 0);
            for stream in 0..STREAMS {
                longest = longest.max(now[stream].len);
                // Early, since a page's first read also pays for translating its address.
                _mm_prefetch::<INTO_L2>(later[stream].source as *const i8);
            }
            for turn in 0..longest.div_ceil(TURN) {
                for stream in 0..STREAMS {
                    // SAFETY: the caller vouches for the tile.
                    unsafe { Self::copy_turn(now[stream], turn * TURN, next[stream]) };
                }
            }
        }
        _mm_sfence();
    }

    /// Each stream's tile in that row. Rows past the end, which are only prefetched, repeat the last.
    #[inline]
    fn row(tiles: &[Piece], row: usize, apart_bits: u32) -> [Piece; STREAMS] {
        let first = ((row >> apart_bits) << apart_bits) * STREAMS + (row & ((1 << apart_bits) - 1));
        std::array::from_fn(|stream| tiles[(first + (stream << apart_bits)).min(tiles.len() - 1)])
    }

    /// # Safety
    /// The tile must be whole lines that are readable, and writable at an aligned target.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_turn(tile: Piece, start: usize, next: Piece) {
        let ahead = start + tile.len.min(AHEAD);
        let wanted =
            if ahead < tile.len { tile.source + ahead } else { next.source + ahead - tile.len };
        let copy_lines = |lines: usize| {
            for line in 0..lines {
                _mm_prefetch::<INTO>((wanted + line * LINE) as *const i8);
                // SAFETY: the line is inside the tile.
                unsafe { copy_line(tile, start + line * LINE) };
            }
        };
        // A whole turn has a constant length, so it unrolls without a branch for each line.
        match tile.len.saturating_sub(start) {
            left if left >= TURN => copy_lines(TURN / LINE),
            left => copy_lines(left / LINE),
        }
    }
}

/// Copies the bytes around the target's whole lines, and returns those lines.
///
/// # Safety
/// The source must be readable and the target writable.
#[inline]
unsafe fn copy_ragged_ends(piece: Piece) -> Piece {
    if (piece.target | piece.len).is_multiple_of(LINE) {
        return piece;
    }
    let head = (piece.target.wrapping_neg() % LINE).min(piece.len);
    let lines = piece.part(head, (piece.len - head) / LINE * LINE);
    for end in [piece.part(0, head), piece.part(head + lines.len, LINE)] {
        if end.len > 0 {
            // SAFETY: both ends are inside the piece.
            unsafe { end.copy() };
        }
    }
    lines
}

/// # Safety
/// The line at `at` must be readable, and writable at an aligned target.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn copy_line(piece: Piece, at: usize) {
    let (from, to) = ((piece.source + at) as *const __m256i, (piece.target + at) as *mut __m256i);
    // SAFETY: the caller vouches for the line.
    unsafe {
        let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
        _mm256_stream_si256(to, halves.0);
        _mm256_stream_si256(to.add(1), halves.1);
    }
}
