//! A faster order for a store of short runs.
//!
//! What slows such a store is translating addresses that lie far apart, and reads wait for that
//! where writes do not. So it reads one layer's pages in rising order, and scatters its writes.

use std::ops::Range;

use crate::layout::Run;
use crate::plan::Piece;
use crate::{Direction, Plan};

const RUN_BYTES_MAX: usize = 8 << 10;
/// The pages that go through all their runs together. More would scatter the writes too widely.
const GROUP_PAGES: usize = 128;

#[derive(Debug)]
pub(crate) struct ByLayer {
    runs: Vec<Run>,
    /// Each page's number and its address in the pool, by number.
    pages: Vec<(u32, usize)>,
}

impl ByLayer {
    /// `None` unless it is a store of short and equal runs, with no page cut between two spans.
    pub fn of(plan: &Plan) -> Option<Self> {
        let (runs, page_bytes) = (plan.layout().runs(), plan.layout().page_bytes());
        let suits = plan.direction() == Direction::Store
            && runs.iter().all(|run| run.len == runs[0].len && run.len <= RUN_BYTES_MAX)
            && plan.spans().all(|(span, _)| span.len.is_multiple_of(page_bytes));
        suits.then(|| {
            let places = plan.spans().flat_map(|(span, _)| {
                let start = span.memory.address() + span.offset;
                (start..start + span.len).step_by(page_bytes)
            });
            let mut pages: Vec<_> = plan.pages().iter().copied().zip(places).collect();
            pages.sort_unstable();
            Self { runs: runs.to_vec(), pages }
        })
    }

    /// The runs that start in this range of its bytes. Each lies in memory that the plan keeps alive.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Piece> {
        let (len, group_pieces) = (self.runs[0].len, GROUP_PAGES * self.runs.len());
        let (start, end) = (range.start.div_ceil(len), range.end.div_ceil(len));
        let group_at = |first: usize| first..self.pages.len().min(first + GROUP_PAGES);
        let mut group = group_at(start / group_pieces * GROUP_PAGES);
        // Counted on from here, since dividing for each piece would cost much of the gain.
        let (within, width) = (start % group_pieces, group.len().max(1));
        let (mut run, mut place) = (within / width, group.start + within % width);
        (start..end).map(move |_| {
            if place == group.end {
                run += 1;
                if run == self.runs.len() {
                    (run, group) = (0, group_at(group.end));
                }
                place = group.start;
            }
            let (Run { address, page_stride, .. }, (page, pool)) =
                (self.runs[run], self.pages[place]);
            place += 1;
            Piece { source: address + page as usize * page_stride, target: pool + run * len, len }
        })
    }
}
