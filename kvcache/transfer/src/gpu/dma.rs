//! Queues copies on a GPU's copy engines, which take no compute from the model.

use crate::Direction;
use crate::driver::abi::{
    CUDA_OVERLAP_WITH_COMPUTE, CopyAttributes, HIP_PREFER_COPY_ENGINES, SOURCE_IN_STREAM_ORDER,
};
use crate::driver::{Driver, GpuError, Stream, Vendor};
use crate::plan::Piece;

/// ROCm faults on a larger batch. The limit also lets a long copy start before all of it is queued.
pub const BATCH_PIECES_MAX: usize = 8192;
/// vLLM and torch map GPU memory in chunks whose sizes are multiples of this.
const GRANULE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::HostToDevice, Self::DeviceToHost, Self::DeviceToDevice];
}

pub fn can_batch(driver: &Driver) -> bool {
    driver.calls.batch.function.is_some() && !driver.is_hip_before((7, 1))
}

/// Splits a piece wherever the engine's side could cross into another allocation, since a driver
/// may refuse a copy that does.
///
/// On CUDA, allocations start at multiples of the granule. On HIP those multiples may be counted
/// from `chunk_base` instead, so this splits at both.
pub fn split_at_chunks(
    piece: Piece,
    direction: Direction,
    chunk_base: Option<usize>,
) -> impl Iterator<Item = Piece> {
    let pages = if direction == Direction::Load { piece.target } else { piece.source };
    let mut done = 0;
    std::iter::from_fn(move || {
        let room = |base: usize| GRANULE_BYTES - (pages + done).wrapping_sub(base) % GRANULE_BYTES;
        let part = piece.part(done, chunk_base.map_or(piece.len, |at| room(at).min(room(0))));
        done += part.len;
        Some(part).filter(|part| part.len > 0)
    })
}

/// # Safety
/// The GPU must be bound, and both ranges valid for `route` until the stream has drained.
pub unsafe fn queue_one(stream: &Stream, route: Route, piece: Piece) -> Result<(), GpuError> {
    let (driver, Piece { source, target, len }) = (stream.device.driver(), piece);
    // SAFETY: the caller keeps both ranges valid until the stream has drained.
    unsafe {
        match route {
            Route::HostToDevice => call!(driver, copy_h2d(target, source, len, stream.handle)),
            Route::DeviceToHost => call!(driver, copy_d2h(target, source, len, stream.handle)),
            Route::DeviceToDevice => call!(driver, copy_d2d(target, source, len, stream.handle)),
        }
    }
}

/// Queues many copies in one call. For pinned memory, CUDA wants the device address here and HIP
/// wants the host address.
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
    // Older releases of HIP refuse attributes, and always copy in stream order.
    let attributes = usize::from(!driver.is_hip_before((7, 13)));
    let (mut first, mut failed) = (0, 0);
    // SAFETY: the caller keeps the ranges valid until the stream has drained. The driver reads the
    // arrays only during the call.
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
