//! The inner loops of a host copy. Which is fastest differs from one CPU to the next.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use crate::avx2::{self, INTO_L1, INTO_L2, Streams};
use crate::plan::Piece;

/// A copy loop that this CPU supports. Only this module makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Memcpy,
    #[cfg(target_arch = "x86_64")]
    Avx2(Variant),
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Variant {
    InOrder,
    TwoStreams,
    FourStreams,
    /// The fastest on AMD's Zen 3 for stores of short runs.
    WideStreams,
    /// The fastest on Intel's Ice Lake, and among the slowest on Zen 3.
    ShortTurns,
}

impl Kernel {
    pub const PORTABLE: Self = Self(Kind::Memcpy);

    /// Every kernel that this CPU can run.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            use Variant::*;
            let variants = [InOrder, TwoStreams, FourStreams, WideStreams, ShortTurns];
            let avx2 = variants.map(|variant| Self(Kind::Avx2(variant)));
            return [&avx2[..], &[Self::PORTABLE]].concat();
        }
        vec![Self::PORTABLE]
    }

    /// The kernel for a source that is in the CPU's cache, and so needs no tuning.
    pub(crate) fn in_order() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self(Kind::Avx2(Variant::InOrder));
        }
        Self::PORTABLE
    }

    /// Copies the pieces. Their bytes become visible before any later write by this thread does.
    ///
    /// # Safety
    /// Each piece's source must be readable and its target writable.
    pub(crate) unsafe fn copy(self, pieces: impl Iterator<Item = Piece>) {
        // SAFETY: the caller guarantees that each piece is valid, and this module makes an AVX2
        // kernel only on a CPU that has AVX2.
        unsafe {
            match self.0 {
                Kind::Memcpy => pieces.for_each(|piece| piece.copy()),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2(variant) => match variant {
                    Variant::InOrder => avx2::copy_in_order(pieces),
                    Variant::TwoStreams => Streams::<2, 512, 512, INTO_L1>::copy(pieces, 4),
                    Variant::FourStreams => Streams::<4, 512, 512, INTO_L1>::copy(pieces, 4),
                    Variant::WideStreams => Streams::<4, 512, 512, INTO_L1>::copy(pieces, 7),
                    Variant::ShortTurns => Streams::<4, 256, 2048, INTO_L2>::copy(pieces, 4),
                },
            }
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Memcpy => "memcpy",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(variant) => match variant {
                Variant::InOrder => "avx2-in-order",
                Variant::TwoStreams => "avx2-2-streams",
                Variant::FourStreams => "avx2-4-streams",
                Variant::WideStreams => "avx2-wide-streams",
                Variant::ShortTurns => "avx2-short-turns",
            },
        })
    }
}
