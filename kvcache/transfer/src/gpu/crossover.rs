//! Measures the run length from which DMA keeps up with the kernel, in a fraction of a second.

use std::time::{Duration, Instant};

use super::dma::Route;
use super::scratch::{SCRATCH_BYTES, Scratch};
use super::{GpuEngine, Paths};
use crate::driver::GpuError;
use crate::{CopyEngine, Direction};

const RUN_KIB: [usize; 9] = [4, 8, 16, 32, 64, 128, 256, 512, 1024];
const TRIES: usize = 3;
/// DMA may be this much slower and still win, since it takes no compute from the model.
const DMA_ALLOWANCE: f64 = 1.05;

/// For each route, the run length below which the kernel is faster than DMA.
pub fn measure(scratch: &Scratch, dma: &Paths, kernel: &Paths) -> Result<[usize; 3], GpuError> {
    let mut engines = [GpuEngine::new(dma)?, GpuEngine::new(kernel)?];
    // Within a GPU the kernel always wins: the driver's own copy is a kernel too, with a launch for
    // each run.
    let mut below = [0, 0, usize::MAX];
    for route in [Route::HostToDevice, Route::DeviceToHost] {
        for run in RUN_KIB.map(|kib| kib << 10) {
            let mut best = [Duration::MAX; 2];
            for _ in 0..TRIES {
                for (engine, best) in engines.iter_mut().zip(&mut best) {
                    *best = time(scratch, engine, route, run)?.min(*best);
                }
            }
            if best[0] <= best[1].mul_f64(DMA_ALLOWANCE) {
                break;
            }
            below[route as usize] = 2 * run;
        }
    }
    Ok(below)
}

fn time(
    scratch: &Scratch,
    engine: &mut GpuEngine,
    route: Route,
    run: usize,
) -> Result<Duration, GpuError> {
    let direction = if route == Route::DeviceToHost { Direction::Store } else { Direction::Load };
    // List the pages backwards, so that no two runs merge into one copy.
    let pages = (0..(SCRATCH_BYTES / run) as u32).rev().collect();
    let plan = scratch.plan(direction, (1, run), pages, &scratch.host)?;
    let started = Instant::now();
    engine.run(plan, None)?;
    Ok(started.elapsed())
}
