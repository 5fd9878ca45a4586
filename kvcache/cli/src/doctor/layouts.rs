//! The ways in which vLLM's CUDA and ROCm backends lay out their KV.

use std::sync::Arc;

use kvcache_transfer::{Dim, Layout, LayoutError, Memory, TensorView};

pub const PAGES: usize = 24;
const LAYERS: usize = 3;
const HEADS: usize = 2;
const TOKENS: usize = 16;

/// Orders of the axes, outermost first: L is the layer, B the block, H the head, N the token, and
/// C the bytes of one head for one token.
const ORDERS: [&str; 6] = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"];

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    order: &'static str,
    /// The length of a page along B. An attention backend's blocks can be smaller than a page.
    rows_per_page: usize,
    content_bytes: usize,
}

impl Shape {
    pub fn all() -> impl Iterator<Item = Self> {
        let sizes = [(1, 512), (2, 256), (1, 37)];
        ORDERS.into_iter().flat_map(move |order| {
            sizes.map(|(rows_per_page, content_bytes)| Self { order, rows_per_page, content_bytes })
        })
    }

    pub fn bytes(self) -> usize {
        self.order.chars().map(|axis| self.len(axis)).product()
    }

    /// Builds the layout as vLLM registers it, with one tensor view for each layer.
    pub fn layout(self, memory: &Arc<Memory>) -> Result<Layout, LayoutError> {
        let dim = |axis| Dim { len: self.len(axis), stride_bytes: self.stride(axis) };
        let view = |layer| TensorView {
            memory: Arc::clone(memory),
            offset_bytes: layer * self.stride('L'),
            element_bytes: 1,
            dims: "BHNC".chars().map(dim).collect(),
        };
        Layout::new((0..LAYERS).map(view).collect(), PAGES)
    }

    /// Copies a page using only the strides, as a reference that is independent of [`Layout`].
    pub fn copy_page(self, (source, from): (&[u8], u32), (target, to): (&mut [u8], u32)) {
        let mut starts = vec![0];
        for (axis, len) in [('L', LAYERS), ('B', self.rows_per_page), ('H', HEADS), ('N', TOKENS)] {
            let steps = |start| (0..len).map(move |step| start + step * self.stride(axis));
            starts = starts.into_iter().flat_map(steps).collect();
        }
        let [from, to] =
            [from, to].map(|page| page as usize * self.rows_per_page * self.stride('B'));
        for start in starts {
            target[to + start..][..self.content_bytes]
                .copy_from_slice(&source[from + start..][..self.content_bytes]);
        }
    }

    fn len(self, axis: char) -> usize {
        match axis {
            'L' => LAYERS,
            'B' => PAGES * self.rows_per_page,
            'H' => HEADS,
            'N' => TOKENS,
            _ => self.content_bytes,
        }
    }

    fn stride(self, axis: char) -> usize {
        self.order.chars().rev().take_while(|&inner| inner != axis).map(|a| self.len(a)).product()
    }
}
