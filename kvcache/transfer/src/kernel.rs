//! The inner loops of a host copy. Which is fastest differs from one CPU to the next.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use crate::avx2::{self, INTO_L1, INTO_L2, Streams};
use crate::plan::Piece;

/// A way to copy that this CPU supports. Only [`Kernel::available`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Memcpy,
    #[cfg(target_arch = "x86_64")]
    Avx2(Shape),
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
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
            use Shape::*;
            let shapes = [InOrder, TwoStreams, FourStreams, WideStreams, ShortTurns];
            return shapes
                .map(|own| Self(Kind::Avx2(own)))
                .into_iter()
                .chain([Self::PORTABLE])
                .collect();
        }
        vec![Self::PORTABLE]
    }

    /// Copies the pieces. On return their bytes are ordered before any later store of this thread.
    ///
    /// # Safety
    /// Each piece's source must be readable and its target writable.
    pub(crate) unsafe fn copy(self, pieces: impl Iterator<Item = Piece>) {
        // SAFETY: the caller vouches for each piece, and `available` found what the kernel needs.
        unsafe {
            match self.0 {
                Kind::Memcpy => pieces.for_each(|piece| piece.copy()),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2(shape) => match shape {
                    Shape::InOrder => avx2::copy_in_order(pieces),
                    Shape::TwoStreams => Streams::<2, 512, 512, INTO_L1>::copy(pieces, 4),
                    Shape::FourStreams => Streams::<4, 512, 512, INTO_L1>::copy(pieces, 4),
                    Shape::WideStreams => Streams::<4, 512, 512, INTO_L1>::copy(pieces, 7),
                    Shape::ShortTurns => Streams::<4, 256, 2048, INTO_L2>::copy(pieces, 4),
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
            Kind::Avx2(shape) => match shape {
                Shape::InOrder => "avx2-in-order",
                Shape::TwoStreams => "avx2-2-streams",
                Shape::FourStreams => "avx2-4-streams",
                Shape::WideStreams => "avx2-wide-streams",
                Shape::ShortTurns => "avx2-short-turns",
            },
        })
    }
}
