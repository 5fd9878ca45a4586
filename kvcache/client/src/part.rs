//! How the blocks of one namespace map onto a rank's pages.

use std::sync::Arc;

use kvcache_transfer::{Direction, Layout, Plan, Span};

use crate::Error;

/// A model whose layers keep several kinds of cache has a namespace, and a part, for each kind.
#[derive(Clone, Debug)]
pub struct Part {
    /// This rank's place in a block.
    pub shard: u32,
    /// A block is one page of each of these groups of layers, and a job lists its pages block by
    /// block. A group has no layout on a rank that has none of its layers.
    pub groups: Vec<Option<Arc<Layout>>>,
    /// Whether each block stands alone, as those of a sliding window and recurrent states do. The
    /// `parent` of a store is then a block that they are of no use without, or the digest.
    pub is_sparse: bool,
}

impl Part {
    pub(crate) fn shard_bytes(&self) -> usize {
        self.groups.iter().flatten().map(|layout| layout.page_bytes()).sum()
    }

    /// The copies between `pages`, those of whole blocks, and `spans`, which hold their shards.
    pub(crate) fn plans(
        &self,
        direction: Direction,
        pages: &[u32],
        spans: Vec<Span>,
    ) -> Result<Vec<Plan>, Error> {
        let layouts = || self.groups.iter().enumerate().filter_map(|(i, l)| Some((i, l.as_ref()?)));
        let sizes: Vec<_> = layouts().map(|(_, layout)| layout.page_bytes()).collect();
        let plan = |((group, layout), spans): ((usize, &Arc<Layout>), _)| {
            let pages = pages.iter().copied().skip(group).step_by(self.groups.len()).collect();
            Ok(Plan::new(direction, Arc::clone(layout), pages, spans)?)
        };
        layouts().zip(deal(spans, &sizes)).map(plan).collect()
    }
}

/// Cuts a stream of bytes into pieces of each of `sizes` in turn, and sorts them by their turn.
fn deal(spans: Vec<Span>, sizes: &[usize]) -> Vec<Vec<Span>> {
    let [first, _, ..] = *sizes else { return vec![spans] };
    let mut hands = vec![Vec::new(); sizes.len()];
    let (mut turn, mut wanted) = (0, first);
    for mut span in spans {
        while span.len > 0 {
            let len = span.len.min(wanted);
            hands[turn].push(Span { len, ..span.clone() });
            (span.offset, span.len, wanted) = (span.offset + len, span.len - len, wanted - len);
            if wanted == 0 {
                turn = (turn + 1) % sizes.len();
                wanted = sizes[turn];
            }
        }
    }
    hands
}
