//! Scratch memory and test patterns, for checking and timing the copy paths.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::{GpuEngine, Paths};
use crate::driver::{Device, GpuError};
use crate::{CopyEngine, Direction, Layout, Memory, Plan, Segment, Span};

pub const SCRATCH_BYTES: usize = 8 << 20;
const LAYERS: usize = 3;
const PAGES: [u32; 4] = [5, 0, 2, 3];
/// The run lengths to test: one aligned, one unaligned, and one longer than the kernel's tile.
const RUN_BYTES: [usize; 3] = [4096, 1001, (64 << 10) + 4112];

pub struct Scratch {
    /// Stands in for the engine's pages.
    pub pages: Arc<Memory>,
    /// Shared memory like the pool's, since a driver may refuse to pin that kind in particular.
    pub host: Arc<Memory>,
    pub unpinned: Arc<Memory>,
    pub hbm: Arc<Memory>,
}

impl Scratch {
    pub fn new(device: &Device) -> Result<Self, GpuError> {
        let on_gpu = || Memory::on_gpu(device, SCRATCH_BYTES).map(Arc::new);
        let host = Memory::map_segment(Segment::create(SCRATCH_BYTES)?.as_fd())?.into();
        let unpinned = Memory::anonymous(SCRATCH_BYTES)?.into();
        Ok(Self { pages: on_gpu()?, host, unpinned, hbm: on_gpu()? })
    }

    /// Loads a pattern from `pool` and stores it back, and checks the result of each direction.
    pub fn round_trip(&self, paths: &Paths, pool: &Arc<Memory>) -> Result<(), GpuError> {
        let mut engine = GpuEngine::new(paths)?;
        for run in RUN_BYTES {
            let len = PAGES.len() * LAYERS * run;
            let pattern = pattern(run as u64, len);
            let layer_bytes = SCRATCH_BYTES / (LAYERS * run) * run;
            let layers = || (0..LAYERS).map(|layer| layer * layer_bytes);
            // The blank area also covers the unused pages between those in `PAGES` and one after,
            // which must not change.
            let blank = vec![0; 7 * run];
            layers().try_for_each(|start| self.pages.upload(start, &blank))?;
            pool.upload(0, &pattern)?;

            engine.run(self.plan(Direction::Load, (LAYERS, run), PAGES.into(), pool)?, None)?;
            for (layer, start) in layers().enumerate() {
                let mut expected = blank.clone();
                for (block, page) in pattern.chunks(LAYERS * run).zip(PAGES) {
                    expected[page as usize * run..][..run]
                        .copy_from_slice(&block[layer * run..][..run]);
                }
                ensure_equal(&self.pages.download(start, blank.len())?, &expected)?;
            }

            pool.upload(0, &vec![0; len])?;
            engine.run(self.plan(Direction::Store, (LAYERS, run), PAGES.into(), pool)?, None)?;
            ensure_equal(&pool.download(0, len)?, &pattern)?;
        }
        Ok(())
    }

    pub fn plan(
        &self,
        direction: Direction,
        (layers, run): (usize, usize),
        pages: Vec<u32>,
        pool: &Arc<Memory>,
    ) -> Result<Plan, GpuError> {
        let layout = Layout::layered(&self.pages, layers, run).map_err(std::io::Error::other)?;
        let span = Span { memory: Arc::clone(pool), offset: 0, len: pages.len() * layers * run };
        Ok(Plan::new(direction, layout.into(), pages, vec![span]).map_err(std::io::Error::other)?)
    }
}

pub fn ensure_equal(found: &[u8], expected: &[u8]) -> Result<(), GpuError> {
    if found == expected { Ok(()) } else { Err(GpuError::WrongBytes) }
}

/// Bytes that vary with their position and with the seed. An HBM segment's stamp is made of them,
/// so all releases must give the same bytes.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = seed.wrapping_add(index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 29)).to_le_bytes()
    };
    (0..).flat_map(word).take(len).collect()
}
