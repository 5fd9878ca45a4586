//! Reorders a store of short runs, so that it reads the engine's pages one layer at a time.
//!
//! Such a store is limited by TLB misses on addresses that lie far apart. A read has to wait for a
//! miss, and a write does not. So this order keeps the reads close together and scatters the
//! writes.

use std::ops::Range;

use crate::layout::Run;
use crate::plan::Piece;
use crate::{Direction, Plan};

const RUN_BYTES_MAX: usize = 8 << 10;
/// How many pages are copied together, layer by layer. More would scatter the writes too widely.
const GROUP_PAGES: usize = 128;

#[derive(Debug)]
pub(crate) struct LayerOrder {
    runs: Vec<Run>,
    /// Each page's number and its address in the pool, sorted by number.
    pages: Vec<(u32, usize)>,
}

impl LayerOrder {
    /// Returns `None` unless the plan stores short runs of equal length, and no page is split
    /// between spans.
    pub fn of(plan: &Plan) -> Option<Self> {
        let (runs, page_bytes) = (plan.layout().runs(), plan.layout().page_bytes());
        let applies = plan.direction() == Direction::Store
            && runs.iter().all(|run| run.len == runs[0].len && run.len <= RUN_BYTES_MAX)
            && plan.spans().all(|(span, _)| span.len.is_multiple_of(page_bytes));
        applies.then(|| {
            let addresses = plan.spans().flat_map(|(span, _)| {
                let start = span.memory.address() + span.offset;
                (start..start + span.len).step_by(page_bytes)
            });
            let mut pages: Vec<_> = plan.pages().iter().copied().zip(addresses).collect();
            pages.sort_unstable();
            Self { runs: runs.to_vec(), pages }
        })
    }

    /// The runs that start in this range of the reordered bytes. Each lies in memory that the plan
    /// keeps alive.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece> {
        let (len, group_pieces) = (self.runs[0].len, GROUP_PAGES * self.runs.len());
        let (start, end) = (range.start.div_ceil(len), range.end.div_ceil(len));
        let group_at = |first: usize| first..self.pages.len().min(first + GROUP_PAGES);
        let mut group = group_at(start / group_pieces * GROUP_PAGES);
        // Divide once here and then count, since a division for each piece would cost much of the
        // gain.
        let (within, width) = (start % group_pieces, group.len().max(1));
        let (mut run, mut index) = (within / width, group.start + within % width);
        (start..end).map(move |_| {
            if index == group.end {
                run += 1;
                if run == self.runs.len() {
                    (run, group) = (0, group_at(group.end));
                }
                index = group.start;
            }
            let (Run { address, page_stride, .. }, (page, pool)) =
                (self.runs[run], self.pages[index]);
            index += 1;
            Piece { source: address + page as usize * page_stride, target: pool + run * len, len }
        })
    }
}
