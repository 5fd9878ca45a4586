//! One copy between engine pages and pool space, checked before any byte moves.

use std::ops::Range;
use std::sync::Arc;

use crate::layout::Run;
use crate::{Layout, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the pool into the engine's pages.
    Load,
    /// From the engine's pages into the pool.
    Store,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("page {page} is out of range: the engine has {pages}")]
    NoSuchPage { page: u32, pages: usize },
    #[error("an extent reaches past the end of its pool segment")]
    OutOfBounds,
    #[error("the pages hold {pages} bytes, but their pool space holds {pool}")]
    SizeMismatch { pages: usize, pool: usize },
}

/// A part of a copy that is contiguous on both sides. Its layout must match `Piece` in kernels.cu.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub source: usize,
    pub target: usize,
    pub len: usize,
}

impl Piece {
    /// The part that starts at the offset `at` and has at most `len` bytes. `at` must not be past
    /// the end.
    #[inline]
    pub fn part(self, at: usize, len: usize) -> Self {
        Self { source: self.source + at, target: self.target + at, len: len.min(self.len - at) }
    }

    /// Adds `shift` to the address on the pool's side of the copy.
    pub fn shift_pool_side(self, direction: Direction, shift: usize) -> Self {
        match direction {
            Direction::Load => Self { source: self.source.wrapping_add(shift), ..self },
            Direction::Store => Self { target: self.target.wrapping_add(shift), ..self },
        }
    }

    /// # Safety
    /// The source must be readable and the target writable.
    pub unsafe fn copy(self) {
        // SAFETY: the caller guarantees that both ranges are valid, and `copy` allows them to
        // overlap.
        unsafe { std::ptr::copy(self.source as *const u8, self.target as *mut u8, self.len) }
    }
}

/// A copy, seen as one stream of bytes. On the engine's side the stream is the pages' runs in
/// order, and on the pool's side it is the spans in order.
#[derive(Debug)]
pub struct Plan {
    direction: Direction,
    layout: Arc<Layout>,
    pages: Vec<u32>,
    spans: Vec<Span>,
    /// Where each span ends in the stream.
    span_ends: Vec<usize>,
}

impl Plan {
    pub fn new(
        direction: Direction,
        layout: Arc<Layout>,
        pages: Vec<u32>,
        mut spans: Vec<Span>,
    ) -> Result<Self, PlanError> {
        if let Some(&page) = pages.iter().find(|&&page| page as usize >= layout.pages()) {
            return Err(PlanError::NoSuchPage { page, pages: layout.pages() });
        }
        if !spans.iter().all(|span| span.memory.contains(span.offset, span.len)) {
            return Err(PlanError::OutOfBounds);
        }
        spans.retain(|span| span.len > 0);
        let mut pool = 0;
        let mut span_ends = Vec::with_capacity(spans.len());
        for span in &spans {
            pool += span.len;
            span_ends.push(pool);
        }
        let page_bytes = pages.len() * layout.page_bytes();
        if pool != page_bytes {
            return Err(PlanError::SizeMismatch { pages: page_bytes, pool });
        }
        Ok(Self { direction, layout, pages, spans, span_ends })
    }

    pub fn bytes(&self) -> usize {
        self.pages.len() * self.layout.page_bytes()
    }

    pub(crate) fn direction(&self) -> Direction {
        self.direction
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// Each span, and its range of the stream.
    pub(crate) fn spans(&self) -> impl Iterator<Item = (&Span, Range<usize>)> {
        self.spans.iter().zip(&self.span_ends).map(|(span, &end)| (span, end - span.len..end))
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.layout.device().is_none() && self.spans.iter().all(|s| s.memory.device().is_none())
    }

    /// Like [`Self::pieces`] for a range within one span, but with adjacent pages merged into one
    /// piece.
    pub(crate) fn merged_pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece> {
        // Two different runs could be adjacent and still lie in different allocations.
        let may_merge = self.layout.runs().len() == 1;
        let mut pieces = self.pieces(range).peekable();
        std::iter::from_fn(move || {
            let mut merged = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| {
                let Piece { source, target, len } = merged;
                may_merge && (source + len, target + len) == (next.source, next.target)
            }) {
                merged.len += next.len;
            }
            Some(merged)
        })
    }

    /// The pieces of a range of the stream. Each lies in memory that this plan keeps alive.
    pub(crate) fn pieces(&self, range: Range<usize>) -> Pieces<'_> {
        let (runs, page_bytes) = (self.layout.runs(), self.layout.page_bytes());
        let (mut run, mut in_run) = (0, range.start % page_bytes);
        while in_run >= runs[run].len {
            in_run -= runs[run].len;
            run += 1;
        }
        Pieces {
            plan: self,
            runs,
            next_span: self.span_ends.partition_point(|&span_end| span_end <= range.start),
            pool: 0..0,
            page: range.start / page_bytes,
            run,
            in_run,
            range: range.start..range.end.min(self.bytes()),
        }
    }
}

/// A cursor on both sides of a copy.
pub(crate) struct Pieces<'a> {
    plan: &'a Plan,
    runs: &'a [Run],
    /// What is left of the stream after the current span.
    range: Range<usize>,
    /// The addresses that are left to copy in the current span.
    pool: Range<usize>,
    next_span: usize,
    page: usize,
    run: usize,
    in_run: usize,
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    /// Always inlined: as a call, it took 2.5% of the time of a copy of 4 KiB runs.
    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        if self.pool.is_empty() {
            if self.range.is_empty() {
                return None;
            }
            let Span { memory, offset, len } = &self.plan.spans[self.next_span];
            let left = self.plan.span_ends[self.next_span] - self.range.start;
            let start = memory.address() + offset + len - left;
            self.pool = start..start + left.min(self.range.len());
            self.range.start += self.pool.len();
            self.next_span += 1;
        }
        let (run, pool) = (self.runs[self.run], self.pool.start);
        let engine =
            run.address + self.plan.pages[self.page] as usize * run.page_stride + self.in_run;
        let len = self.pool.len().min(run.len - self.in_run);
        self.pool.start += len;
        self.in_run += len;
        if self.in_run == run.len {
            (self.run, self.in_run) = (self.run + 1, 0);
            if self.run == self.runs.len() {
                (self.page, self.run) = (self.page + 1, 0);
            }
        }
        Some(match self.plan.direction {
            Direction::Load => Piece { source: pool, target: engine, len },
            Direction::Store => Piece { source: engine, target: pool, len },
        })
    }
}
