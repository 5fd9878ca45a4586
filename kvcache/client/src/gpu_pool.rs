//! What a GPU needs of one session's pool: pinned DRAM, and its part of the HBM tier.
//!
//! Mapping memory from a background thread can hang an engine's graph capture. So until the engine
//! serves, memory is mapped only when the worker's owner asks, and is never released.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use kvcache_proto::v1;
use kvcache_transfer::Memory;
use kvcache_transfer::gpu::{GpuError, HbmSegment, Paths};
use parking_lot::{Condvar, Mutex};
use tokio::sync::SetOnce;

use crate::pinner::Pinner;
use crate::timeouts::CALL_TIMEOUT;

const WARNINGS_MAX: usize = 64;

/// A worker's GPU. It outlives the worker's sessions.
#[derive(Debug)]
pub(crate) struct Gpu {
    pub paths: Paths,
    pub serving: SetOnce<()>,
    shared_memory: OnceLock<Result<(), GpuError>>,
    pub pinner: Pinner,
    pub warnings: Arc<Mutex<Vec<String>>>,
}

impl Gpu {
    pub fn new(paths: Paths) -> io::Result<Self> {
        let warnings = Arc::new(Mutex::new(paths.faults().to_vec()));
        let shared = Arc::clone(&warnings);
        let pinner = Pinner::start(paths.device().clone(), move |text| warn(&shared, text))?;
        let (serving, shared_memory) = Default::default();
        Ok(Self { paths, serving, shared_memory, pinner, warnings })
    }

    pub fn uuid(&self) -> &str {
        &self.paths.device().info().uuid
    }
}

fn warn(warnings: &Mutex<Vec<String>>, message: String) {
    let mut warnings = warnings.lock();
    if warnings.len() < WARNINGS_MAX {
        warnings.push(message);
    }
}

#[derive(Debug)]
pub(crate) struct GpuPool {
    pub gpu: Arc<Gpu>,
    used: Mutex<HashSet<u32>>,
    hbm_failed: AtomicBool,
    offered: Vec<v1::HbmSegment>,
    files: Mutex<Vec<OwnedFd>>,
    arrived: Condvar,
    hbm: OnceLock<Vec<Arc<Memory>>>,
}

impl GpuPool {
    pub fn new(gpu: Arc<Gpu>, offered: Vec<v1::HbmSegment>) -> Self {
        let (used, hbm_failed, files, arrived, hbm) = Default::default();
        Self { gpu, used, hbm_failed, offered, files, arrived, hbm }
    }

    /// Asks for a DRAM segment that a lease names to be pinned. Until it is, copies to and from it
    /// go through a small pinned buffer.
    pub fn note_use(&self, index: u32, segment: &Arc<Memory>) {
        if self.gpu.paths.may_pin() && self.used.lock().insert(index) {
            self.gpu.pinner.request(segment);
        }
    }

    pub fn add_hbm(&self, file: OwnedFd) {
        let mut files = self.files.lock();
        if files.len() < self.offered.len() {
            files.push(file);
        }
        self.arrived.notify_all();
    }

    /// The HBM tier's segments. There are none if this GPU has no such tier, or cannot use it.
    pub fn hbm(&self) -> &[Arc<Memory>] {
        self.hbm.get_or_init(|| {
            self.import().unwrap_or_else(|error| {
                self.stop_using_hbm(&error);
                Vec::new()
            })
        })
    }

    pub fn uses_hbm(&self) -> bool {
        !self.hbm().is_empty() && !self.hbm_failed.load(Ordering::Relaxed)
    }

    pub fn stop_using_hbm(&self, cause: &dyn std::error::Error) {
        self.hbm_failed.store(true, Ordering::Relaxed);
        warn(&self.gpu.warnings, format!("the HBM tier is off for this worker: {cause}"));
    }

    fn import(&self) -> Result<Vec<Arc<Memory>>, GpuError> {
        let (mut files, wanted) = (self.files.lock(), self.offered.len());
        self.arrived.wait_while_for(&mut files, |files| files.len() < wanted, CALL_TIMEOUT);
        // An open descriptor would hold the memory after the mapping has gone.
        let arrived = std::mem::take(&mut *files);
        drop(files);
        if arrived.len() < wanted {
            return Err(GpuError::Unusable("the daemon did not send its segments".into()));
        }
        if wanted > 0 {
            self.gpu.shared_memory.get_or_init(|| self.gpu.paths.check_shared_memory()).clone()?;
        }
        let import = |(file, segment): (&OwnedFd, &v1::HbmSegment)| {
            let (device, len) = (self.gpu.paths.device(), segment.bytes as usize);
            HbmSegment::import(device, file.as_fd(), len, segment.stamp).map(Arc::new)
        };
        arrived.iter().zip(&self.offered).map(import).collect()
    }
}
