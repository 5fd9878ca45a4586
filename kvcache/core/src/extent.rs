//! A range of pool memory.

/// A segment and an offset in it.
pub(crate) type Address = (u32, u32);

/// Contiguous bytes of one pool segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub segment: u32,
    pub offset: u32,
    pub len: u32,
}

impl Extent {
    pub(crate) fn address(self) -> Address {
        (self.segment, self.offset)
    }

    pub(crate) fn is_followed_by(self, next: Self) -> bool {
        self.segment == next.segment && self.offset + self.len == next.offset
    }

    /// Joins the two extents, if they are adjacent in either order.
    pub(crate) fn joined(self, other: Self) -> Option<Self> {
        let (first, second) =
            if self.offset < other.offset { (self, other) } else { (other, self) };
        first.is_followed_by(second).then(|| Self { len: first.len + second.len, ..first })
    }
}
