//! Copies between a GPU's pages and the pool, on a stream of its own.

use super::dma::{self, BATCH_PIECES_MAX, Route};
use super::kernels::{CopyKernel, TILE_BYTES, TILES_PER_LAUNCH, tiles_per_launch};
use super::stream::Stream;
use super::{Fence, GpuError, Paths, Vendor};
use crate::plan::Piece;
use crate::{CopyEngine, Direction, Plan};

#[derive(Debug)]
pub struct GpuEngine {
    paths: Paths,
    stream: Stream,
    kernel: Option<CopyKernel>,
    /// The route of `batch` and `tiles`, which wait to be queued together.
    route: Route,
    batch: Vec<Piece>,
    tiles: Vec<Piece>,
}

impl CopyEngine for GpuEngine {
    fn run(&mut self, plan: Plan, after: Option<&Fence>) -> Result<(), GpuError> {
        let device = self.stream.device.clone();
        let mut pool_gpus = plan.spans().filter_map(|(span, _)| span.memory.device());
        if plan.layout().device() != Some(&device) || pool_gpus.any(|other| *other != device) {
            return Err(GpuError::Unusable(format!("the memory is not on {}", device.info())));
        }
        let _bound = device.bind()?;
        after.map(|fence| self.stream.follow(fence)).transpose()?;
        // SAFETY: the GPU is bound and has the pages, and `plan` lives until the stream has drained.
        let queued = unsafe { self.queue(&plan) };
        // After a failure too: what was queued before it is still running.
        let drained = self.stream.drain();
        self.batch.clear();
        self.tiles.clear();
        self.kernel.iter_mut().for_each(CopyKernel::rewind);
        queued.and(drained)
    }
}

impl GpuEngine {
    pub fn new(paths: &Paths) -> Result<Self, GpuError> {
        let uses_kernel = paths.kernel_below.iter().any(|&bytes| bytes > 0);
        Ok(Self {
            paths: paths.clone(),
            stream: Stream::new(&paths.device)?,
            kernel: uses_kernel.then(|| CopyKernel::new(&paths.device, paths.pin)).transpose()?,
            route: Route::In,
            batch: Vec::new(),
            tiles: Vec::new(),
        })
    }

    /// # Safety
    /// The GPU must be bound and have the plan's pages. `plan` must outlive what this queues.
    unsafe fn queue(&mut self, plan: &Plan) -> Result<(), GpuError> {
        let is_cuda = self.stream.device.driver().vendor() == Vendor::Cuda;
        // A span at a time, since no copy may cross from one registration into another.
        for (span, range) in plan.spans() {
            let route = match (span.memory.device(), plan.direction()) {
                (Some(_), _) => Route::Within,
                (None, Direction::Load) => Route::In,
                (None, Direction::Store) => Route::Out,
            };
            if route != self.route {
                // SAFETY: what waits is from this plan.
                unsafe { self.flush() }?;
                self.route = route;
            }
            let on_gpu = span.memory.address_on(&self.stream.device);
            let shift = on_gpu.map(|address| address.wrapping_sub(span.memory.address()));
            for piece in plan.merged_pieces(range) {
                match shift {
                    Some(shift) if piece.len < self.paths.kernel_below[route as usize] => {
                        self.tiles.extend(tiles(piece.with_pool_moved(plan.direction(), shift)));
                    }
                    Some(shift) if self.paths.batch && is_cuda => {
                        self.batch.push(piece.with_pool_moved(plan.direction(), shift));
                    }
                    Some(_) if self.paths.batch => self.batch.push(piece),
                    // SAFETY: the plan checked the piece's bounds.
                    _ => unsafe { dma::queue_one(&self.stream, route, piece) }?,
                }
                if self.batch.len() >= BATCH_PIECES_MAX || self.tiles.len() >= TILES_PER_LAUNCH {
                    // SAFETY: what waits is from this plan.
                    unsafe { self.flush() }?;
                }
            }
        }
        // SAFETY: what waits is from this plan.
        unsafe { self.flush() }
    }

    /// # Safety
    /// The GPU must be bound, and the waiting pieces valid until the stream has drained.
    unsafe fn flush(&mut self) -> Result<(), GpuError> {
        if !self.batch.is_empty() {
            // SAFETY: the caller vouches for the pieces.
            unsafe { dma::queue_batch(&self.stream, &self.batch) }?;
            self.batch.clear();
        }
        if let Some(kernel) = &mut self.kernel {
            for tiles in self.tiles.chunks(tiles_per_launch(self.route)) {
                // SAFETY: the caller vouches for the tiles, and the kernel has only this stream.
                unsafe { kernel.queue(&self.stream, self.route, tiles) }?;
            }
            self.tiles.clear();
        }
        Ok(())
    }
}

fn tiles(piece: Piece) -> impl Iterator<Item = Piece> {
    (0..piece.len).step_by(TILE_BYTES).map(move |at| piece.part(at, TILE_BYTES))
}
