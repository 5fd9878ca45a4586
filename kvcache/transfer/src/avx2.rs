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
/// Scattered pages stall one stream of reads at each jump. Several streams hide those stalls.
const STREAMS: usize = 4;
/// The streams lie this many tiles apart. Further apart, they were slower on scattered pages.
const STREAM_TILES: usize = 16;
/// What a stream copies in its turn. Shorter turns break up the CPU's write combining.
const TURN_BYTES: usize = 256;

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
            _mm_prefetch::<_MM_HINT_T0>((lines.source + at + PREFETCH_AHEAD) as *const i8);
            // SAFETY: `lines` is whole aligned lines of the piece.
            unsafe { copy_line(lines, at) };
        }
    }
    // Non-temporal stores are not ordered with the store that reports them done.
    _mm_sfence();
}

/// As several streams that take turns, each prefetching across its jumps.
///
/// # Safety
/// The CPU must have AVX2, each piece's source must be readable and its target writable.
pub unsafe fn copy_interleaved(pieces: impl Iterator<Item = Piece>) {
    let mut tiles = Vec::with_capacity(1024);
    for piece in pieces {
        // SAFETY: the caller vouches for the piece.
        let lines = unsafe { copy_ragged_ends(piece) };
        tiles.extend((0..lines.len).step_by(TILE_BYTES).map(|at| lines.part(at, TILE_BYTES)));
    }
    if let Some(&last) = tiles.last() {
        tiles.resize(tiles.len().next_multiple_of(STREAMS * STREAM_TILES), last.part(0, 0));
        // SAFETY: each tile is whole aligned lines of a piece.
        unsafe { copy_tiles(&tiles) };
    }
}

/// Plain loops only: iterator adapters are not inlined into a function with a target feature.
///
/// # Safety
/// Each tile must be whole lines that are readable, and writable at an aligned target.
#[target_feature(enable = "avx2")]
unsafe fn copy_tiles(tiles: &[Piece]) {
    for row in 0..tiles.len() / STREAMS {
        let (now, next) = (row_of(tiles, row), row_of(tiles, row + 1));
        let (later, mut longest) = (row_of(tiles, row + 2), 0);
        for stream in 0..STREAMS {
            longest = longest.max(now[stream].len);
            // Early, since a page's first read also pays for translating its address.
            _mm_prefetch::<_MM_HINT_T1>(later[stream].source as *const i8);
        }
        for turn in 0..longest.div_ceil(TURN_BYTES) {
            for stream in 0..STREAMS {
                // SAFETY: the caller vouches for the tile.
                unsafe { copy_turn(now[stream], turn * TURN_BYTES, next[stream]) };
            }
        }
    }
    _mm_sfence();
}

/// Each stream's tile in that row. Rows past the end, which are only prefetched, repeat the last.
#[inline]
fn row_of(tiles: &[Piece], row: usize) -> [Piece; STREAMS] {
    let first = row / STREAM_TILES * STREAM_TILES * STREAMS + row % STREAM_TILES;
    std::array::from_fn(|stream| tiles[(first + stream * STREAM_TILES).min(tiles.len() - 1)])
}

/// # Safety
/// The tile must be whole lines that are readable, and writable at an aligned target.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn copy_turn(tile: Piece, start: usize, next: Piece) {
    let ahead = start + tile.len.min(TILE_BYTES / 2);
    let wanted =
        if ahead < tile.len { tile.source + ahead } else { next.source + ahead - tile.len };
    for line in 0..TURN_BYTES / LINE {
        if start + line * LINE < tile.len {
            // Into L2, which can have far more reads outstanding than L1.
            _mm_prefetch::<_MM_HINT_T1>((wanted + line * LINE) as *const i8);
            // SAFETY: the line is inside the tile.
            unsafe { copy_line(tile, start + line * LINE) };
        }
    }
}

/// Copies the bytes around the target's whole lines, and returns those lines.
///
/// # Safety
/// The source must be readable and the target writable.
#[inline]
unsafe fn copy_ragged_ends(piece: Piece) -> Piece {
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
