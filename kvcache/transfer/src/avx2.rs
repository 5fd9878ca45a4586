//! Copy loops that use AVX2's non-temporal stores.
//!
//! An ordinary store first reads its target into the cache, which is a third of a copy's memory
//! traffic. A non-temporal store skips that read, and does not push the engine's data out of the
//! CPU's caches.

use std::arch::x86_64::{
    __m256i, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256,
    _mm256_stream_si256,
};

use crate::plan::Piece;

const LINE: usize = 64;
const TILE_BYTES: usize = 4096;

pub const INTO_L1: i32 = _MM_HINT_T0;
/// Prefetching into L2 allows far more reads in flight than prefetching into L1.
pub const INTO_L2: i32 = _MM_HINT_T1;

/// Copies each piece from front to back.
///
/// # Safety
/// Each piece's source must be readable and its target writable.
#[target_feature(enable = "avx2")]
pub unsafe fn copy_in_order(pieces: impl Iterator<Item = Piece>) {
    const PREFETCH_AHEAD: usize = 1024;
    for piece in pieces {
        // SAFETY: the caller guarantees that the piece is readable and writable.
        let lines = unsafe { copy_unaligned_ends(piece) };
        for line in 0..lines.len / LINE {
            let at = line * LINE;
            _mm_prefetch::<INTO_L1>((lines.source + at + PREFETCH_AHEAD) as *const i8);
            // SAFETY: `lines` lies within the piece, and its target is whole, aligned cache lines.
            unsafe { copy_line(lines, at) };
        }
    }
    // Without a fence, another thread could see the copy reported as done before it sees the bytes.
    _mm_sfence();
}

/// A copy loop that interleaves `STREAMS` sequences of reads. With scattered pages, one sequence
/// stalls at each jump to another page, and the others hide that stall.
///
/// Each stream copies `TURN` bytes at a time, and prefetches `AHEAD` bytes ahead, even across a
/// jump, into the cache level `INTO`.
pub struct Streams<const STREAMS: usize, const TURN: usize, const AHEAD: usize, const INTO: i32>;

impl<const STREAMS: usize, const TURN: usize, const AHEAD: usize, const INTO: i32>
    Streams<STREAMS, TURN, AHEAD, INTO>
{
    /// Cuts the pieces into tiles and copies them. The streams start `1 << spacing_log2` tiles
    /// apart, or closer in a short copy.
    ///
    /// # Safety
    /// The CPU must have AVX2, each piece's source must be readable and its target writable.
    pub unsafe fn copy(pieces: impl Iterator<Item = Piece>, spacing_log2: u32) {
        let mut tiles = Vec::with_capacity(1024);
        for piece in pieces {
            // SAFETY: the caller guarantees that the piece is readable and writable.
            let lines = unsafe { copy_unaligned_ends(piece) };
            let mut at = 0;
            while at < lines.len {
                tiles.push(lines.part(at, TILE_BYTES));
                at += TILE_BYTES;
            }
        }
        if let Some(&last) = tiles.last() {
            // Narrow the spacing so that every stream has tiles: an idle stream hides no stall.
            let spacing_log2 = spacing_log2.min(tiles.len().div_ceil(STREAMS).ilog2());
            tiles.resize(tiles.len().next_multiple_of(STREAMS << spacing_log2), last.part(0, 0));
            // SAFETY: each tile lies within a piece, and its target is whole, aligned cache lines.
            unsafe { Self::copy_tiles(&tiles, spacing_log2) };
        }
    }

    /// This uses plain loops, because iterator adapters are not inlined into a function that has a
    /// target feature.
    ///
    /// # Safety
    /// Each tile must be whole cache lines that are readable, and writable at an aligned target.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_tiles(tiles: &[Piece], spacing_log2: u32) {
        for row in 0..tiles.len() / STREAMS {
            let now = Self::row(tiles, row, spacing_log2);
            let next = Self::row(tiles, row + 1, spacing_log2);
            let (later, mut longest) = (Self::row(tiles, row + 2, spacing_log2), 0);
            for stream in 0..STREAMS {
                longest = longest.max(now[stream].len);
                // Prefetch two rows ahead, since a page's first read also pays for a TLB miss.
                _mm_prefetch::<INTO_L2>(later[stream].source as *const i8);
            }
            for turn in 0..longest.div_ceil(TURN) {
                for stream in 0..STREAMS {
                    // SAFETY: the caller guarantees that every tile is valid and aligned.
                    unsafe { Self::copy_turn(now[stream], turn * TURN, next[stream]) };
                }
            }
        }
        _mm_sfence();
    }

    /// The tile that each stream copies in this row. A row past the end is only prefetched, and
    /// repeats the last tile.
    #[inline]
    fn row(tiles: &[Piece], row: usize, spacing_log2: u32) -> [Piece; STREAMS] {
        let first =
            ((row >> spacing_log2) << spacing_log2) * STREAMS + (row & ((1 << spacing_log2) - 1));
        std::array::from_fn(|stream| tiles[(first + (stream << spacing_log2)).min(tiles.len() - 1)])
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

/// Copies the unaligned bytes at both ends of a piece, and returns the aligned part between them.
///
/// # Safety
/// The source must be readable and the target writable.
#[inline]
unsafe fn copy_unaligned_ends(piece: Piece) -> Piece {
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
    // SAFETY: the caller guarantees that the line is valid and its target aligned.
    unsafe {
        let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
        _mm256_stream_si256(to, halves.0);
        _mm256_stream_si256(to.add(1), halves.1);
    }
}
