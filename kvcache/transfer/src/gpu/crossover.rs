//! Measures the run length from which DMA keeps up with the kernel. It takes a fraction of a second.

use std::time::{Duration, Instant};

use super::dma::Route;
use super::self_check::{SCRATCH_BYTES, Scratch};
use super::{GpuEngine, GpuError, Paths};
use crate::{CopyEngine, Direction};

const RUN_KIB: [usize; 9] = [4, 8, 16, 32, 64, 128, 256, 512, 1024];
const TRIES: usize = 3;
/// DMA takes no compute from the model, so it wins a near tie.
const DMA_ALLOWANCE: f64 = 1.05;

/// By route, the length below which the kernel is faster.
pub fn measure(scratch: &Scratch, dma: &Paths, kernel: &Paths) -> Result<[usize; 3], GpuError> {
    let mut engines = [GpuEngine::new(dma)?, GpuEngine::new(kernel)?];
    // Within a GPU a driver's own copy is a kernel too, with a launch for each run.
    let mut below = [0, 0, usize::MAX];
    for route in [Route::In, Route::Out] {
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
    let direction = if route == Route::Out { Direction::Store } else { Direction::Load };
    // Backwards, so that no two runs merge.
    let pages = (0..(SCRATCH_BYTES / run) as u32).rev().collect();
    let plan = scratch.plan(direction, (1, run), pages, &scratch.host)?;
    let started = Instant::now();
    engine.run(plan, None)?;
    Ok(started.elapsed())
}
