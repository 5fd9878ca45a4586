//! The inner loops of a host copy.

use std::fmt;

use crate::plan::Piece;

/// A way to copy that this CPU supports. Only [`Kernel::available`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Memcpy,
    #[cfg(target_arch = "x86_64")]
    Avx2NonTemporal,
}

impl Kernel {
    pub const PORTABLE: Self = Self(Kind::Memcpy);

    /// Every kernel that this CPU can run, the preferred one last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return vec![Self::PORTABLE, Self(Kind::Avx2NonTemporal)];
        }
        vec![Self::PORTABLE]
    }

    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::PORTABLE)
    }

    /// Copies the pieces. On return their bytes are ordered before any later store of this thread.
    ///
    /// # Safety
    /// Each piece's source must be readable and its target writable.
    pub(crate) unsafe fn copy(self, pieces: impl Iterator<Item = Piece>) {
        match self.0 {
            // SAFETY: the caller vouches for each piece.
            Kind::Memcpy => pieces.for_each(|piece| unsafe { copy_plain(piece) }),
            // SAFETY: the caller vouches for each piece, and `available` found AVX2.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2NonTemporal => unsafe { avx2::copy(pieces) },
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Memcpy => "memcpy",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2NonTemporal => "avx2-non-temporal",
        })
    }
}

/// # Safety
/// The source must be readable and the target writable.
unsafe fn copy_plain(Piece { source, target, len }: Piece) {
    // SAFETY: the caller vouches for both ranges, and `copy` allows them to overlap.
    unsafe { std::ptr::copy(source as *const u8, target as *mut u8, len) }
}

/// Non-temporal stores skip the read that an ordinary store makes of its target, a third of a
/// copy's memory traffic, and leave the engine's working set in the CPU's caches.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    use super::{Piece, copy_plain};

    const LINE: usize = 64;
    /// The hardware prefetcher cannot guess where the next piece is, so reads are requested
    /// this many bytes ahead, across pieces.
    const PREFETCH_AHEAD: usize = 1024;

    /// # Safety
    /// Each piece's source must be readable and its target writable.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(pieces: impl Iterator<Item = Piece>) {
        let mut pieces = pieces.peekable();
        while let Some(Piece { source, target, len }) = pieces.next() {
            let next_source = pieces.peek().map_or(source, |next| next.source);
            let head = (target.wrapping_neg() % LINE).min(len);
            let tail = head + (len - head) / LINE * LINE;
            for at in (head..tail).step_by(LINE) {
                let ahead = at + PREFETCH_AHEAD;
                let wanted = if ahead < len { source + ahead } else { next_source + ahead - len };
                _mm_prefetch::<_MM_HINT_T0>(wanted as *const i8);
                let (from, to) = ((source + at) as *const __m256i, (target + at) as *mut __m256i);
                // SAFETY: the line is inside the piece, and `head` aligned its target.
                unsafe {
                    let halves = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                    _mm256_stream_si256(to, halves.0);
                    _mm256_stream_si256(to.add(1), halves.1);
                }
            }
            for (at, len) in [(0, head), (tail, len - tail)] {
                if len > 0 {
                    // SAFETY: both ends are inside the piece.
                    unsafe { copy_plain(Piece { source: source + at, target: target + at, len }) };
                }
            }
        }
        // Non-temporal stores are not ordered with the store that reports them done.
        _mm_sfence();
    }
}
