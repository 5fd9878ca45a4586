//! Copies between a GPU's pages and the pool, on a stream of its own.

use std::ops::Range;
use std::sync::Arc;

use super::Paths;
use super::dma::{self, BATCH_PIECES_MAX, Route};
use super::kernels::{CopyKernel, TILE_BYTES, TILES_PER_LAUNCH, tiles_per_launch};
use super::staging::{self, Batch, PoolPart, Staging};
use crate::driver::{Fence, GpuError, Stream, Vendor};
use crate::plan::Piece;
use crate::{CopyEngine, Direction, Memory, Plan};

#[derive(Debug)]
pub struct GpuEngine {
    paths: Paths,
    stream: Stream,
    kernel: Option<CopyKernel>,
    /// Allocated the first time that a copy meets unpinned memory.
    staging: Option<Arc<Staging>>,
    /// The route of the pending pieces in `batch` and `tiles`.
    route: Route,
    /// Pieces that are pending for the next batched DMA call.
    batch: Vec<Piece>,
    /// Pieces that are pending for the next launch of the copy kernel.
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
        after.map(|fence| self.stream.wait_for(fence)).transpose()?;
        // SAFETY: the GPU is bound and has the pages, and `plan` lives until the stream drains.
        let queued = unsafe { self.queue(&plan) };
        // Drain even after a failure, since what was queued before the failure is still running.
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
            route: Route::HostToDevice,
            batch: Vec::new(),
            tiles: Vec::new(),
        })
    }

    /// # Safety
    /// The GPU must be bound and have the plan's pages. `plan` must outlive what this queues.
    unsafe fn queue(&mut self, plan: &Plan) -> Result<(), GpuError> {
        let mut unpinned = Vec::new();
        // Queue one span at a time, since a copy must not cross from one pinned range into another.
        for (span, range) in plan.spans() {
            if span.memory.address_on(&self.stream.device).is_none() && self.can_stage() {
                unpinned.push((span.clone(), range));
            } else {
                // SAFETY: the caller keeps the plan alive, and the range lies in this span's
                // memory.
                unsafe { self.queue_range(plan, range, &span.memory, 0) }?;
            }
        }
        // SAFETY: the pending pieces are from this plan, which the caller keeps alive, and `self`
        // keeps the staging buffers alive.
        unsafe {
            self.flush()?;
            self.staging.clone().map_or(Ok(()), |staging| self.stage(plan, &staging, unpinned))
        }
    }

    /// Allocates the staging buffers if needed. If that fails, the driver's own slow copy is used
    /// from then on.
    fn can_stage(&mut self) -> bool {
        if self.paths.staging && self.staging.is_none() {
            self.staging = Staging::new(&self.stream.device).ok().map(Arc::new);
            self.paths.staging = self.staging.is_some();
        }
        self.paths.staging
    }

    /// # Safety
    /// As for [`Self::queue`]. `unpinned` must be parts of the plan, and `staging` must outlive
    /// what this queues.
    unsafe fn stage(
        &mut self,
        plan: &Plan,
        staging: &Staging,
        unpinned: Vec<PoolPart>,
    ) -> Result<(), GpuError> {
        let (direction, mut previous) = (plan.direction(), None);
        let finish = |batch: Batch| {
            batch.copied.wait()?;
            match direction {
                Direction::Store => staging.copy(direction, &batch.buffer, &batch.parts),
                Direction::Load => Ok(()),
            }
        };
        // Finish each batch right after queueing the next, so that its buffer is free for the one
        // after.
        for (parts, buffer) in
            staging::group_by_buffer(unpinned).into_iter().zip(staging.buffers.iter().cycle())
        {
            if direction == Direction::Load {
                staging.copy(direction, buffer, &parts)?;
            }
            let mut offset = 0;
            for (span, range) in &parts {
                let address = buffer.address_of(offset, span.len);
                let shift = address.wrapping_sub(span.memory.address() + span.offset);
                // SAFETY: `shift` moves the pool's side into the range of the buffer that
                // `address_of` checked.
                unsafe { self.queue_range(plan, range.clone(), buffer, shift) }?;
                offset += span.len;
            }
            // SAFETY: the pending pieces are from this plan, which the caller keeps alive.
            unsafe { self.flush() }?;
            let batch = Batch { buffer: buffer.clone(), parts, copied: self.stream.fence()? };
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
            (Some(_), _) => Route::DeviceToDevice,
            (None, Direction::Load) => Route::HostToDevice,
            (None, Direction::Store) => Route::DeviceToHost,
        };
        if route != self.route {
            // SAFETY: the pending pieces are from this plan, which the caller keeps alive.
            unsafe { self.flush() }?;
            self.route = route;
        }
        let is_cuda = self.stream.device.driver().vendor() == Vendor::Cuda;
        let to_gpu = pool.address_on(&self.stream.device).map(|at| at.wrapping_sub(pool.address()));
        for piece in plan.merged_pieces(range).map(|own| own.shift_pool_side(direction, shift)) {
            if let Some(to_gpu) = to_gpu
                && piece.len < self.paths.kernel_below[route as usize]
            {
                self.tiles.extend(tiles(piece.shift_pool_side(direction, to_gpu)));
                if self.tiles.len() >= TILES_PER_LAUNCH {
                    // SAFETY: the pending pieces are from this plan, which the caller keeps alive.
                    unsafe { self.flush() }?;
                }
                continue;
            }
            for part in dma::split_at_chunks(piece, direction, plan.layout().chunk_base()) {
                match to_gpu.filter(|_| self.paths.batch) {
                    Some(to_gpu) if is_cuda => {
                        self.batch.push(part.shift_pool_side(direction, to_gpu));
                    }
                    Some(_) => self.batch.push(part),
                    // SAFETY: the plan checked the engine's side, and the caller guarantees the
                    // pool's side.
                    None => unsafe { dma::queue_one(&self.stream, route, part) }?,
                }
                if self.batch.len() >= BATCH_PIECES_MAX {
                    // SAFETY: the pending pieces are from this plan, which the caller keeps alive.
                    unsafe { self.flush() }?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The GPU must be bound, and the pending pieces valid until the stream has drained.
    unsafe fn flush(&mut self) -> Result<(), GpuError> {
        if !self.batch.is_empty() {
            // SAFETY: the caller keeps the pending pieces valid until the stream has drained.
            unsafe { dma::queue_batch(&self.stream, &self.batch) }?;
            self.batch.clear();
        }
        if let Some(kernel) = &mut self.kernel {
            for tiles in self.tiles.chunks(tiles_per_launch(self.route)) {
                // SAFETY: the caller keeps the tiles valid, and this kernel is used on no other
                // stream.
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
