//! How the blocks of one namespace map onto a rank's pages.

use std::sync::Arc;

use kvcache_transfer::gpu::Fence;
use kvcache_transfer::{CopyEngine, Direction, Layout, Plan, Span};

use crate::error::Error;

/// The layers of a model that keep one kind of cache, such as full attention or a sliding window.
/// Each part has a namespace of its own.
#[derive(Clone, Debug)]
pub struct Part {
    /// Which of a block's shards this rank copies.
    pub shard: u32,
    /// A block is one page of each of these groups of layers, and a job lists its pages block by
    /// block. A group has no layout on a rank that has none of its layers.
    pub groups: Vec<Option<Arc<Layout>>>,
    /// Whether each block stands alone, as those of a sliding window and recurrent states do. A
    /// store's `parent` is then the full-attention block that they go with, or the namespace
    /// digest.
    pub is_sparse: bool,
}

impl Part {
    /// A part whose blocks form chains, and have one page each.
    pub fn chained(shard: u32, layout: impl Into<Arc<Layout>>) -> Arc<Self> {
        Arc::new(Self { shard, groups: vec![Some(layout.into())], is_sparse: false })
    }

    pub(crate) fn shard_bytes(&self) -> usize {
        self.groups.iter().flatten().map(|layout| layout.page_bytes()).sum()
    }

    /// Copies between `pages`, which are those of whole blocks, and `spans`, which hold the shards.
    pub(crate) fn copy(
        &self,
        engine: &mut dyn CopyEngine,
        direction: Direction,
        pages: &[u32],
        spans: Vec<Span>,
        after: Option<&Fence>,
    ) -> Result<(), Error> {
        let layouts = || self.groups.iter().enumerate().filter_map(|(i, l)| Some((i, l.as_ref()?)));
        let sizes: Vec<_> = layouts().map(|(_, layout)| layout.page_bytes()).collect();
        let plan = |((group, layout), spans): ((usize, &Arc<Layout>), _)| {
            let pages = pages.iter().copied().skip(group).step_by(self.groups.len()).collect();
            Plan::new(direction, Arc::clone(layout), pages, spans)
        };
        // Every plan is checked before any byte moves.
        let plans: Vec<_> =
            layouts().zip(deinterleave(spans, &sizes)).map(plan).collect::<Result<_, _>>()?;
        for plan in plans.into_iter().filter(|plan| plan.bytes() > 0) {
            engine.run(plan, after)?;
        }
        Ok(())
    }
}

/// A shard is one page of each group in turn, with these `sizes`. Returns each group's spans.
fn deinterleave(spans: Vec<Span>, sizes: &[usize]) -> Vec<Vec<Span>> {
    let [first, _, ..] = *sizes else { return vec![spans] };
    let mut by_group = vec![Vec::new(); sizes.len()];
    let (mut group, mut wanted) = (0, first);
    for mut span in spans {
        while span.len > 0 {
            let len = span.len.min(wanted);
            by_group[group].push(Span { len, ..span.clone() });
            (span.offset, span.len, wanted) = (span.offset + len, span.len - len, wanted - len);
            if wanted == 0 {
                group = (group + 1) % sizes.len();
                wanted = sizes[group];
            }
        }
    }
    by_group
}
