//! Describes an engine's KV tensors as strided runs. A *run* is a contiguous range of bytes.
//!
//! Whatever the attention backend's layout, every page consists of the same few runs, each at a
//! fixed stride from one page to the next. Bounds are checked here, once, so that a copy has to
//! check only its page numbers.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::Memory;
use crate::driver::Device;

const RUNS_MAX: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Dim {
    pub len: usize,
    pub stride_bytes: usize,
}

/// A strided tensor whose first dimension counts pages, or equal parts of pages.
#[derive(Clone, Debug)]
pub struct TensorView {
    pub memory: Arc<Memory>,
    pub offset_bytes: usize,
    pub element_bytes: usize,
    pub dims: Vec<Dim>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("there are no KV bytes to copy")]
    Empty,
    #[error("a KV tensor has {rows} rows, which is not a multiple of the {pages} pages")]
    NotPaged { rows: usize, pages: usize },
    #[error("a KV tensor reaches past the end of its storage")]
    OutOfBounds,
    #[error("the pages of a KV tensor overlap")]
    Overlap,
    #[error("a page is scattered over more than {RUNS_MAX} runs")]
    TooManyRuns,
    #[error("the KV tensors are on more than one device")]
    MixedDevices,
}

/// `len` contiguous bytes of each page: those of page `p` are at `address + p * page_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub address: usize,
    pub page_stride: usize,
    pub len: usize,
}

/// Where an engine's pages are. The pool holds a page as its runs, joined in order.
#[derive(Debug)]
pub struct Layout {
    runs: Vec<Run>,
    pages: usize,
    page_bytes: usize,
    views: Vec<TensorView>,
}

impl Layout {
    pub fn new(views: Vec<TensorView>, pages: usize) -> Result<Self, LayoutError> {
        if views.windows(2).any(|pair| pair[0].memory.device() != pair[1].memory.device()) {
            return Err(LayoutError::MixedDevices);
        }
        let mut seen = std::collections::HashSet::new();
        let mut runs: Vec<Run> = Vec::new();
        for view in &views {
            // Layers that share their KV register the same bytes twice.
            for run in view_runs(view, pages)?.into_iter().filter(|&run| seen.insert(run)) {
                match runs.last_mut() {
                    Some(last)
                        if last.page_stride == run.page_stride
                            && last.address + last.len == run.address =>
                    {
                        last.len += run.len;
                    }
                    _ => runs.push(run),
                }
            }
        }
        match runs.iter().map(|run| run.len).sum() {
            0 => Err(LayoutError::Empty),
            page_bytes => Ok(Self { runs, pages, page_bytes, views }),
        }
    }

    /// The layout of vLLM on a CPU: one tensor for each of `layers`, with its pages back to back.
    pub fn layered(
        memory: &Arc<Memory>,
        layers: usize,
        run_bytes: usize,
    ) -> Result<Self, LayoutError> {
        let pages = memory.size().checked_div(layers * run_bytes).unwrap_or(0);
        let view = |layer| TensorView {
            memory: Arc::clone(memory),
            offset_bytes: layer * pages * run_bytes,
            element_bytes: run_bytes,
            dims: vec![Dim { len: pages, stride_bytes: run_bytes }],
        };
        Self::new((0..layers).map(view).collect(), pages)
    }

    /// The GPU that holds the pages, or `None` if they are in host memory.
    pub fn device(&self) -> Option<&Device> {
        self.views.first()?.memory.device()
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The length of each of a page's runs.
    pub fn run_bytes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.runs.iter().map(|run| run.len)
    }

    /// The start of the pages' memory, if that memory may consist of several allocations.
    pub(crate) fn chunk_base(&self) -> Option<usize> {
        let memory = &self.views.first()?.memory;
        memory.is_chunked.then(|| memory.address())
    }

    pub(crate) fn runs(&self) -> &[Run] {
        &self.runs
    }
}

fn view_runs(view: &TensorView, pages: usize) -> Result<Vec<Run>, LayoutError> {
    let Some((rows, inner)) = view.dims.split_first() else { return Err(LayoutError::Empty) };
    if pages == 0 || view.element_bytes == 0 || view.dims.iter().any(|dim| dim.len == 0) {
        return Err(LayoutError::Empty);
    }
    if !rows.len.is_multiple_of(pages) {
        return Err(LayoutError::NotPaged { rows: rows.len, pages });
    }
    let reach = view.dims.iter().try_fold(view.element_bytes, |reach, dim| {
        reach.checked_add((dim.len - 1).checked_mul(dim.stride_bytes)?)
    });
    if !reach.is_some_and(|reach| view.memory.contains(view.offset_bytes, reach)) {
        return Err(LayoutError::OutOfBounds);
    }

    let rows_per_page = Dim { len: rows.len / pages, ..*rows };
    let page_stride = rows_per_page.len * rows.stride_bytes;
    let mut dims: Vec<Dim> = inner.iter().copied().chain([rows_per_page]).collect();
    dims.retain(|dim| dim.len > 1);
    dims.sort_by_key(|dim| Reverse(dim.stride_bytes));

    let mut len = view.element_bytes;
    while let Some(dense) = dims.pop_if(|dim| dim.stride_bytes == len) {
        len *= dense.len;
    }
    if pages > 1 && page_stride < len {
        return Err(LayoutError::Overlap);
    }
    let mut addresses = vec![view.memory.address() + view.offset_bytes];
    for dim in dims {
        if addresses.len().saturating_mul(dim.len) > RUNS_MAX {
            return Err(LayoutError::TooManyRuns);
        }
        let steps = |start| (0..dim.len).map(move |step| start + step * dim.stride_bytes);
        addresses = addresses.into_iter().flat_map(steps).collect();
    }
    Ok(addresses.into_iter().map(|address| Run { address, page_stride, len }).collect())
}
