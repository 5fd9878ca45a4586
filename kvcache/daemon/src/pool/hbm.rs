//! Allocates the HBM tier. All of it exists before the daemon answers, and so before an engine that
//! waits for the daemon measures its GPU's free memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvcache_core::ByteSize;
use kvcache_proto::v1;
use kvcache_transfer::gpu::{Device, Driver, GpuError, GpuInfo, HbmSegment};

use crate::Error;

const SEGMENT_BYTES: u64 = 1 << 30;
/// An allowance for what vLLM takes before it looks at the free memory: a context, and NCCL.
const ENGINE_CONTEXT_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub(crate) struct GpuPool {
    pub uuid: String,
    pub segments: Vec<HbmSegment>,
}

impl GpuPool {
    pub fn describe(&self) -> Vec<v1::HbmSegment> {
        let describe =
            |own: &HbmSegment| v1::HbmSegment { bytes: own.size() as u64, stamp: own.stamp() };
        self.segments.iter().map(describe).collect()
    }
}

/// Takes over another daemon's pool on one GPU.
pub(crate) fn adopt(
    uuid: &str,
    segments: &[v1::HbmSegment],
    files: Vec<OwnedFd>,
) -> Result<GpuPool, Error> {
    let import = || {
        let driver = Driver::find()?;
        let device = Device::open(&driver, driver.gpu_named(uuid)?.ordinal)?;
        let adopt = |(own, file): (&v1::HbmSegment, _)| {
            HbmSegment::adopt(&device, file, own.bytes as usize, own.stamp)
        };
        segments.iter().zip(files).map(adopt).collect::<Result<_, GpuError>>()
    };
    let segments = import()
        .map_err(|error| Error::Takeover(format!("its HBM pool cannot be mapped: {error}")))?;
    Ok(GpuPool { uuid: uuid.into(), segments })
}

/// Allocates `size` on each of the GPUs that `wanted` names, or on all if it names none.
pub(crate) fn allocate(size: ByteSize, wanted: &[String]) -> Result<Vec<GpuPool>, Error> {
    let failed = |error| Error::Hbm(size, error);
    let driver = Driver::find().map_err(failed)?;
    let mut gpus = match wanted {
        [] => driver.gpus(),
        names => names.iter().map(|name| driver.gpu_named(name)).collect(),
    }
    .map_err(failed)?;
    gpus.sort_by_key(|gpu| gpu.ordinal);
    gpus.dedup();
    gpus.iter().map(|gpu| allocate_on(&driver, gpu, size).map_err(failed)).collect()
}

fn allocate_on(driver: &Arc<Driver>, gpu: &GpuInfo, size: ByteSize) -> Result<GpuPool, GpuError> {
    let device = Device::open(driver, gpu.ordinal)?;
    let (free, total) = device.memory()?;
    let step = HbmSegment::granularity(&device)? as u64;
    let room = format!("{gpu} has {} free of {}", ByteSize(free), ByteSize(total));
    if size.0 > free {
        let remedy = "lower --hbm, or start the daemon before the engine";
        return Err(GpuError::Unusable(format!("{room}: {remedy}")));
    }
    if size.0 < step {
        return Err(GpuError::Unusable(format!(
            "the least that {gpu} gives is {}",
            ByteSize(step)
        )));
    }
    let bytes = size.0 / step * step;
    let segments = (0..bytes).step_by(SEGMENT_BYTES as usize).map(|start| {
        let len = (bytes - start).min(SEGMENT_BYTES) as usize;
        HbmSegment::create(&device, len, rand::random())
    });
    let segments = (segments.collect::<Result<_, _>>())
        .map_err(|error| GpuError::Unusable(format!("{room}, but {error}")))?;
    let left = device.memory()?.0.saturating_sub(ENGINE_CONTEXT_BYTES) as f64 / total as f64;
    tracing::info!(
        "HBM pool ready: {} on {gpu}, under {driver}; keep vLLM's gpu-memory-utilization there \
         below {:.2}",
        ByteSize(bytes),
        (left * 100.0).floor() / 100.0,
    );
    Ok(GpuPool { uuid: gpu.uuid.clone(), segments })
}
