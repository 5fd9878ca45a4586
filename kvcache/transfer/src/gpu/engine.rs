//! Copies between a GPU's pages and the pool, on a stream of its own.

use std::ops::Range;
use std::sync::Arc;

use super::dma::{self, BATCH_PIECES_MAX, Route};
use super::kernels::{CopyKernel, TILE_BYTES, TILES_PER_LAUNCH, tiles_per_launch};
use super::staging::{self, Batch, Staging, Stretch};
use super::stream::Stream;
use super::{Fence, GpuError, Paths, Vendor};
use crate::plan::Piece;
use crate::{CopyEngine, Direction, Memory, Plan};

#[derive(Debug)]
pub struct GpuEngine {
    paths: Paths,
    stream: Stream,
    kernel: Option<CopyKernel>,
    /// Made when it is first needed.
    staging: Option<Arc<Staging>>,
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
            staging: None,
            route: Route::In,
            batch: Vec::new(),
            tiles: Vec::new(),
        })
    }

    /// # Safety
    /// The GPU must be bound and have the plan's pages. `plan` must outlive what this queues.
    unsafe fn queue(&mut self, plan: &Plan) -> Result<(), GpuError> {
        let mut unpinned = Vec::new();
        // A span at a time, since no copy may cross from one registration into another.
        for (span, range) in plan.spans() {
            if span.memory.address_on(&self.stream.device).is_none() && self.can_stage() {
                unpinned.push((span.clone(), range));
            } else {
                // SAFETY: the caller vouches for the plan, and the range is this span's.
                unsafe { self.queue_range(plan, range, &span.memory, 0) }?;
            }
        }
        // SAFETY: what waits is from this plan, and `self` keeps the staging buffers alive.
        unsafe {
            self.flush()?;
            self.staging.clone().map_or(Ok(()), |staging| self.stage(plan, &staging, unpinned))
        }
    }

    /// If the buffers cannot be had, the driver's own slow copy takes their place.
    fn can_stage(&mut self) -> bool {
        if self.paths.staging && self.staging.is_none() {
            self.staging = Staging::new(&self.stream.device).ok().map(Arc::new);
            self.paths.staging = self.staging.is_some();
        }
        self.paths.staging
    }

    /// # Safety
    /// As for [`Self::queue`]. The stretches must be the plan's, and `staging` must outlive it too.
    unsafe fn stage(
        &mut self,
        plan: &Plan,
        staging: &Staging,
        unpinned: Vec<Stretch>,
    ) -> Result<(), GpuError> {
        let (direction, mut previous) = (plan.direction(), None);
        let finish = |batch: Batch| {
            batch.copied.wait()?;
            match direction {
                Direction::Store => staging.copy(direction, &batch.buffer, &batch.stretches),
                Direction::Load => Ok(()),
            }
        };
        // Each batch is finished right after the next is queued, which frees its buffer in time.
        for (stretches, buffer) in
            staging::by_buffer(unpinned).into_iter().zip(staging.buffers.iter().cycle())
        {
            if direction == Direction::Load {
                staging.copy(direction, buffer, &stretches)?;
            }
            let mut offset = 0;
            for (span, range) in &stretches {
                let place = buffer.address_of(offset, span.len);
                let shift = place.wrapping_sub(span.memory.address() + span.offset);
                // SAFETY: the shift moves the stretch to a range of the buffer that was checked.
                unsafe { self.queue_range(plan, range.clone(), buffer, shift) }?;
                offset += span.len;
            }
            // SAFETY: what waits is from this plan.
            unsafe { self.flush() }?;
            let batch = Batch { buffer: buffer.clone(), stretches, copied: self.stream.fence()? };
            previous.replace(batch).map(finish).transpose()?;
        }
        previous.map_or(Ok(()), finish)
    }

    /// # Safety
    /// As for [`Self::queue`]. With `shift` added, the pool's side of the range must lie in `pool`.
    unsafe fn queue_range(
        &mut self,
        plan: &Plan,
        range: Range<usize>,
        pool: &Memory,
        shift: usize,
    ) -> Result<(), GpuError> {
        let direction = plan.direction();
        let route = match (pool.device(), direction) {
            (Some(_), _) => Route::Within,
            (None, Direction::Load) => Route::In,
            (None, Direction::Store) => Route::Out,
        };
        if route != self.route {
            // SAFETY: what waits is from this plan.
            unsafe { self.flush() }?;
            self.route = route;
        }
        let is_cuda = self.stream.device.driver().vendor() == Vendor::Cuda;
        let to_gpu = pool.address_on(&self.stream.device).map(|at| at.wrapping_sub(pool.address()));
        for piece in plan.merged_pieces(range).map(|own| own.with_pool_moved(direction, shift)) {
            if let Some(to_gpu) = to_gpu
                && piece.len < self.paths.kernel_below[route as usize]
            {
                self.tiles.extend(tiles(piece.with_pool_moved(direction, to_gpu)));
                if self.tiles.len() >= TILES_PER_LAUNCH {
                    // SAFETY: what waits is from this plan.
                    unsafe { self.flush() }?;
                }
                continue;
            }
            for part in dma::within_chunks(piece, direction, plan.layout().chunked_from()) {
                match to_gpu.filter(|_| self.paths.batch) {
                    Some(to_gpu) if is_cuda => {
                        self.batch.push(part.with_pool_moved(direction, to_gpu));
                    }
                    Some(_) => self.batch.push(part),
                    // SAFETY: the plan checked the pages' side, and the caller the pool's.
                    None => unsafe { dma::queue_one(&self.stream, route, part) }?,
                }
                if self.batch.len() >= BATCH_PIECES_MAX {
                    // SAFETY: what waits is from this plan.
                    unsafe { self.flush() }?;
                }
            }
        }
        Ok(())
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
