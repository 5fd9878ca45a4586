//! Chooses the inner loop of a host copy at run time.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use crate::avx2;
use crate::plan::Piece;

/// A way to copy that this CPU supports. Only [`Kernel::available`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Memcpy,
    /// The usual fastest way for one large copy, and so a yardstick for the next.
    #[cfg(target_arch = "x86_64")]
    Avx2InOrder,
    #[cfg(target_arch = "x86_64")]
    Avx2Interleaved,
}

impl Kernel {
    pub const PORTABLE: Self = Self(Kind::Memcpy);

    /// Every kernel that this CPU can run, the preferred one last.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return vec![Self::PORTABLE, Self(Kind::Avx2InOrder), Self(Kind::Avx2Interleaved)];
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
        // SAFETY: the caller vouches for each piece, and `available` found what the kernel needs.
        unsafe {
            match self.0 {
                Kind::Memcpy => pieces.for_each(|piece| piece.copy()),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2InOrder => avx2::copy_in_order(pieces),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2Interleaved => avx2::copy_interleaved(pieces),
            }
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Memcpy => "memcpy",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2InOrder => "avx2-in-order",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2Interleaved => "avx2-interleaved",
        })
    }
}
