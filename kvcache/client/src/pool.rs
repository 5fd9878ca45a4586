//! This process's mapping of the daemon's pool.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use kvcache_core::FIRST_HBM_SEGMENT;
use kvcache_proto::pool_socket::{SegmentKind, SegmentMessage};
use kvcache_proto::v1;
use kvcache_transfer::{Memory, Span};
use parking_lot::{Condvar, Mutex};
use tokio::task::spawn_blocking;

use crate::error::Error;
use crate::gpu_pool::{Gpu, GpuPool};
use crate::timeouts::CALL_TIMEOUT;

/// What a client does with the pool.
#[derive(Clone, Debug)]
pub(crate) enum PoolUse {
    Lookups,
    Host,
    Gpu(Arc<Gpu>),
}

impl PoolUse {
    /// The UUID of the GPU whose HBM pool the client wants, or else an empty string.
    pub fn hbm_gpu(&self) -> &str {
        match self {
            Self::Gpu(gpu) if gpu.paths.may_use_hbm() => gpu.uuid(),
            _ => "",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Pool {
    maps_dram: bool,
    epoch: u64,
    /// The mappings of an earlier session with the same pool, which are reused so they stay pinned.
    inherited: Mutex<VecDeque<Arc<Memory>>>,
    segments: Mutex<Vec<Arc<Memory>>>,
    grown: Condvar,
    gpu: Option<Arc<GpuPool>>,
}

impl Pool {
    pub fn new(usage: &PoolUse, attached: v1::AttachResponse, earlier: Option<&Self>) -> Self {
        let epoch = attached.pool_epoch;
        let earlier = earlier.filter(|earlier| earlier.epoch == epoch);
        let inherited = earlier.map(|earlier| earlier.segments.lock().clone()).unwrap_or_default();
        let gpu = match usage {
            PoolUse::Gpu(gpu) => Some(GpuPool::new(Arc::clone(gpu), attached.hbm_segments).into()),
            _ => None,
        };
        Self {
            maps_dram: !matches!(usage, PoolUse::Lookups),
            epoch,
            inherited: Mutex::new(inherited.into()),
            segments: Mutex::default(),
            grown: Condvar::new(),
            gpu,
        }
    }

    pub fn receive(
        &self,
        SegmentMessage { kind, replaces, file }: SegmentMessage,
    ) -> Result<(), Error> {
        match (kind, replaces, &self.gpu) {
            (_, Some(index), _) => self.replace(index as usize, &file)?,
            (SegmentKind::Dram, ..) if self.maps_dram => self.map(&file)?,
            (SegmentKind::Hbm, _, Some(gpu)) => gpu.add_hbm(file),
            _ => {}
        }
        Ok(())
    }

    /// Maps the next DRAM segment. Its page tables are filled in the background.
    fn map(&self, file: &OwnedFd) -> Result<(), Error> {
        let mapped = map_segment(file)?;
        // If the sizes differ, the daemon has retired the segment in the meantime.
        let inherited = self.inherited.lock().pop_front().filter(|own| own.size() == mapped.size());
        let segment = inherited.unwrap_or(mapped);
        let wanted = Arc::downgrade(&segment);
        spawn_blocking(move || wanted.upgrade().map(|segment| segment.prefault()));
        self.segments.lock().push(segment);
        self.grown.notify_all();
        Ok(())
    }

    /// Unmaps a segment that a shrinking pool has given up. No lease names it any more.
    fn replace(&self, index: usize, file: &OwnedFd) -> Result<(), Error> {
        if let Some(segment) = self.segments.lock().get_mut(index) {
            self.drop_later(std::mem::replace(segment, map_segment(file)?));
        }
        Ok(())
    }

    /// Unmaps a pool whose session has ended.
    pub fn retire(self: Arc<Self>) {
        self.drop_later(Arc::clone(&self));
    }

    /// Drops mapped memory in the background. On a GPU that waits until graph capture has ended.
    fn drop_later(&self, memory: impl Send + 'static) {
        let gpu = self.gpu.as_ref().map(|pool| Arc::clone(&pool.gpu));
        tokio::spawn(async move {
            if let Some(gpu) = gpu {
                gpu.serving.wait().await;
            }
            spawn_blocking(move || drop(memory));
        });
    }

    /// Maps this GPU's part of the HBM tier on this thread.
    pub fn prepare_for_gpu(&self) {
        self.gpu.iter().for_each(|gpu| _ = gpu.hbm());
    }

    /// The UUID of the GPU whose HBM pool is mapped here, or else an empty string.
    pub fn hbm_gpu(&self) -> &str {
        self.gpu.as_ref().filter(|pool| pool.uses_hbm()).map_or("", |pool| pool.gpu.uuid())
    }

    pub fn stop_using_hbm(&self, cause: &Error) {
        self.gpu.iter().for_each(|gpu| gpu.stop_using_hbm(cause));
    }

    pub fn resolve(&self, extents: &[v1::Extent]) -> Result<Vec<Span>, Error> {
        let span = |extent: &v1::Extent| {
            let memory = match extent.segment.checked_sub(FIRST_HBM_SEGMENT) {
                Some(index) => (self.gpu.as_ref().and_then(|gpu| gpu.hbm().get(index as usize)))
                    .ok_or_else(|| Error::Map("a lease names HBM that is not mapped".into()))?
                    .clone(),
                None => {
                    // A lease can name a new segment before that segment's descriptor has arrived.
                    let segment =
                        self.dram_segment(extent.segment as usize).ok_or(Error::Timeout)?;
                    self.gpu.iter().for_each(|gpu| gpu.note_use(extent.segment, &segment));
                    segment
                }
            };
            Ok(Span { memory, offset: extent.offset as usize, len: extent.length as usize })
        };
        extents.iter().map(span).collect()
    }

    fn dram_segment(&self, index: usize) -> Option<Arc<Memory>> {
        let mut segments = self.segments.lock();
        if segments.len() <= index {
            self.grown.wait_while_for(
                &mut segments,
                |segments| segments.len() <= index,
                CALL_TIMEOUT,
            );
        }
        segments.get(index).cloned()
    }
}

fn map_segment(file: &OwnedFd) -> Result<Arc<Memory>, Error> {
    Memory::map_segment(file.as_fd()).map(Arc::new).map_err(|error| Error::Map(error.to_string()))
}
