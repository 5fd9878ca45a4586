//! Every kernel, on every layout, moves exactly the bytes of the chosen pages.
#![cfg(test)]

use std::num::NonZeroUsize;
use std::sync::Arc;

use kvcache_transfer::{
    Dim, Direction, HostEngine, Kernel, Layout, LayoutError, Memory, Plan, PlanError, Span,
    TensorView,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LAYER: usize = 0;
const ROW: usize = 1;

fn memory(bytes: &[u8]) -> Arc<Memory> {
    let memory = Memory::anonymous(bytes.len()).unwrap();
    memory.write(0, bytes);
    Arc::new(memory)
}

fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.size()];
    memory.read(0, &mut bytes);
    bytes
}

/// No byte of the pattern is zero, so a byte that was not copied stands out.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at.wrapping_mul(0x9E37_79B9) >> 13) as u8 | 1).collect()
}

/// A dense `[layer, row, head, token, content]` tensor of bytes, stored in some order of its axes.
struct Tensor {
    lens: [usize; 5],
    strides: [usize; 5],
}

impl Tensor {
    fn new(lens: [usize; 5], outermost_first: [usize; 4]) -> Self {
        let (mut strides, mut stride) = ([1; 5], lens[4]);
        for axis in outermost_first.into_iter().rev() {
            strides[axis] = stride;
            stride *= lens[axis];
        }
        Self { lens, strides }
    }

    fn bytes(&self) -> usize {
        self.lens.iter().product()
    }

    fn views(&self, memory: &Arc<Memory>) -> Vec<TensorView> {
        let dim = |axis: usize| Dim { len: self.lens[axis], stride_bytes: self.strides[axis] };
        let view = |layer| TensorView {
            memory: Arc::clone(memory),
            offset_bytes: layer * self.strides[LAYER],
            element_bytes: 1,
            dims: (ROW..5).map(dim).collect(),
        };
        (0..self.lens[LAYER]).map(view).collect()
    }

    fn row_at(&self, offset: usize) -> usize {
        offset / self.strides[ROW] % self.lens[ROW]
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pages_survive_a_round_trip_to_other_pages(
        (layers, rows_per_page, heads, tokens) in (1..4usize, 1..3usize, 1..4usize, 1..5usize),
        content in 1..300usize,
        order in Just([0, 1, 2, 3]).prop_shuffle(),
        from in Just(vec![0u32, 1, 2, 3, 4]).prop_shuffle(),
        to in Just(vec![0u32, 1, 2, 3, 4]).prop_shuffle(),
        (count, cut, gap) in (1..=5usize, any::<prop::sample::Index>(), 0..70usize),
    ) {
        let tensor = Tensor::new([layers, 5 * rows_per_page, heads, tokens, content], order);
        let original = pattern(tensor.bytes());
        let (from, to) = (&from[..count], &to[..count]);
        let expected: Vec<u8> = (0..tensor.bytes())
            .map(|at| {
                let page = tensor.row_at(at) / rows_per_page;
                let page_stride = rows_per_page * tensor.strides[ROW];
                let copied = to.iter().position(|&to| to as usize == page);
                copied.map_or(0, |i| original[at + from[i] as usize * page_stride - page * page_stride])
            })
            .collect();

        for kernel in Kernel::available() {
            let engine = HostEngine::new(NonZeroUsize::MIN).unwrap().with_kernel(kernel);
            let bytes = tensor.bytes() / 5 * count;
            let (pool, cut) = (memory(&vec![0; bytes + gap]), cut.index(bytes));
            let span = |offset, len| Span { memory: Arc::clone(&pool), offset, len };
            let spans = vec![span(bytes + gap - cut, cut), span(0, bytes - cut)];
            let target = memory(&vec![0; tensor.bytes()]);
            for (direction, memory, pages) in
                [(Direction::Store, &memory(&original), from), (Direction::Load, &target, to)]
            {
                let layout = Arc::new(Layout::new(tensor.views(memory), 5).unwrap());
                engine.copy(Plan::new(direction, layout, pages.to_vec(), spans.clone()).unwrap());
            }
            prop_assert!(contents(&target) == expected, "{kernel}");
            prop_assert_eq!(&contents(&pool)[bytes - cut..][..gap], &vec![0; gap][..]);
        }
    }
}

#[test]
fn threads_share_a_copy_whose_chunks_end_inside_runs() {
    store_on_threads(3, 20, 100_003);
}

#[test]
fn a_store_that_is_reordered_by_layer_is_exact() {
    store_on_threads(5, 300, 4099);
    store_on_threads(32, 128, 4096);
}

fn store_on_threads(layers: usize, pages: usize, run: usize) {
    let original = pattern(layers * pages * run);
    let layout = Arc::new(Layout::layered(&memory(&original), layers, run).unwrap());
    let order: Vec<usize> = (0..pages).map(|page| page * 7 % pages).collect();
    let expected: Vec<&[u8]> = (order.iter())
        .flat_map(|page| (0..layers).map(move |layer| (layer * pages + page) * run))
        .map(|start| &original[start..start + run])
        .collect();
    for kernel in Kernel::available() {
        let pool = memory(&vec![0; original.len()]);
        let (span, cut) =
            (|offset, len| Span { memory: Arc::clone(&pool), offset, len }, 9 * layers * run);
        let spans = vec![span(0, cut), span(cut, original.len() - cut)];
        let pages = order.iter().map(|&page| page as u32).collect();
        let plan = Plan::new(Direction::Store, Arc::clone(&layout), pages, spans).unwrap();
        HostEngine::new(NonZeroUsize::new(4).unwrap()).unwrap().with_kernel(kernel).copy(plan);
        assert!(contents(&pool) == expected.concat(), "{kernel}");
    }
}

#[test]
fn layouts_reduce_to_the_fewest_runs() {
    let runs = |order, copies| {
        let tensor = Tensor::new([3, 5, 2, 4, 16], order);
        let views = tensor.views(&memory(&pattern(tensor.bytes())));
        let layout = Layout::new(vec![views; copies].concat(), 5).unwrap();
        assert_eq!(layout.page_bytes(), tensor.bytes() / 5);
        layout.run_bytes().len()
    };
    assert_eq!(runs([1, 0, 3, 2], 1), 1, "pages outermost");
    assert_eq!(runs([0, 1, 3, 2], 1), 3, "layers outermost");
    assert_eq!(runs([0, 2, 1, 3], 1), 6, "heads outside pages");
    assert_eq!(runs([0, 1, 2, 3], 2), 3, "layers that alias");
}

#[test]
fn bad_layouts_and_plans_are_refused() {
    let memory = memory(&pattern(640));
    let layout = |offset_bytes, len, stride_bytes, pages| {
        let dims = vec![Dim { len, stride_bytes }];
        let view =
            TensorView { memory: Arc::clone(&memory), offset_bytes, element_bytes: 64, dims };
        Layout::new(vec![view], pages)
    };
    assert_eq!(layout(1, 10, 64, 10).unwrap_err(), LayoutError::OutOfBounds);
    assert_eq!(layout(0, 10, usize::MAX, 10).unwrap_err(), LayoutError::OutOfBounds);
    assert_eq!(layout(0, 10, 32, 10).unwrap_err(), LayoutError::Overlap);
    assert_eq!(layout(0, 10, 64, 3).unwrap_err(), LayoutError::NotPaged { rows: 10, pages: 3 });
    assert_eq!(layout(0, 10, 64, 0).unwrap_err(), LayoutError::Empty);

    let good = Arc::new(layout(0, 10, 64, 10).unwrap());
    let plan = |page, offset, len| {
        let spans = vec![Span { memory: Arc::clone(&memory), offset, len }];
        Plan::new(Direction::Load, Arc::clone(&good), vec![page], spans).unwrap_err()
    };
    assert_eq!(plan(10, 0, 64), PlanError::NoSuchPage { page: 10, pages: 10 });
    assert_eq!(plan(0, 600, 64), PlanError::OutOfBounds);
    assert_eq!(plan(0, 0, 65), PlanError::SizeMismatch { pages: 64, pool: 65 });
}
