//! Queues copies on a GPU's copy engines, which take no compute from the model.

use super::abi::{
    CUDA_OVERLAP_WITH_COMPUTE, CopyAttributes, HIP_PREFER_COPY_ENGINES, SOURCE_IN_STREAM_ORDER,
};
use super::stream::Stream;
use super::{Driver, GpuError, Vendor};
use crate::Direction;
use crate::plan::Piece;

/// ROCm faults on a larger batch. It also lets a long copy start before it is all queued.
pub const BATCH_PIECES_MAX: usize = 8192;
/// vLLM and torch map GPU memory in chunks whose sizes are multiples of this.
const GRANULE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// From the host to the GPU.
    In,
    Out,
    Within,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::In, Self::Out, Self::Within];
}

pub fn can_batch(driver: &Driver) -> bool {
    driver.calls.batch.function.is_some() && !driver.is_hip_before((7, 1))
}

/// Cuts a piece wherever the pages' side could pass into another chunk, which a driver may refuse.
///
/// CUDA puts chunks at multiples of the granule, and HIP need only count them from `chunked_from`.
pub fn within_chunks(
    piece: Piece,
    direction: Direction,
    chunked_from: Option<usize>,
) -> impl Iterator<Item = Piece> {
    let pages = if direction == Direction::Load { piece.target } else { piece.source };
    let mut done = 0;
    std::iter::from_fn(move || {
        let room = |base: usize| GRANULE_BYTES - (pages + done).wrapping_sub(base) % GRANULE_BYTES;
        let part = piece.part(done, chunked_from.map_or(piece.len, |at| room(at).min(room(0))));
        done += part.len;
        Some(part).filter(|part| part.len > 0)
    })
}

/// # Safety
/// The GPU must be bound, and both ranges valid for `route` until the stream has drained.
pub unsafe fn queue_one(stream: &Stream, route: Route, piece: Piece) -> Result<(), GpuError> {
    let (driver, Piece { source, target, len }) = (stream.device.driver(), piece);
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        match route {
            Route::In => call!(driver, copy_in(target, source, len, stream.handle)),
            Route::Out => call!(driver, copy_out(target, source, len, stream.handle)),
            Route::Within => call!(driver, copy_within(target, source, len, stream.handle)),
        }
    }
}

/// CUDA takes pinned memory by its device address here, and HIP by the host's.
///
/// # Safety
/// As for [`queue_one`].
pub unsafe fn queue_batch(stream: &Stream, pieces: &[Piece]) -> Result<(), GpuError> {
    let driver = stream.device.driver();
    let column = |field: fn(&Piece) -> usize| pieces.iter().map(field).collect::<Vec<_>>();
    let (mut targets, mut sources) = (column(|piece| piece.target), column(|piece| piece.source));
    let mut lens = column(|piece| piece.len);
    let mut order = CopyAttributes { source_order: SOURCE_IN_STREAM_ORDER, ..Default::default() };
    order.flags = match driver.vendor() {
        Vendor::Cuda => CUDA_OVERLAP_WITH_COMPUTE,
        Vendor::Hip if driver.is_hip_before((7, 16)) => 0,
        // Otherwise the batch would run on the compute units.
        Vendor::Hip => HIP_PREFER_COPY_ENGINES,
    };
    // Older HIP refuses attributes, and always keeps the stream's order.
    let attributes = usize::from(!driver.is_hip_before((7, 13)));
    let (mut first, mut failed) = (0, 0);
    // SAFETY: the caller vouches for the ranges. The driver reads the arrays during the call.
    unsafe {
        call!(
            driver,
            batch(
                targets.as_mut_ptr(),
                sources.as_mut_ptr(),
                lens.as_mut_ptr(),
                pieces.len(),
                &mut order,
                &mut first,
                attributes,
                &mut failed,
                stream.handle,
            )
        )
    }
}
