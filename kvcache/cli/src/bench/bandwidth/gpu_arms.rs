//! The copies that the GPU benchmark compares. They use the copy engines, without a daemon.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use kvcache_transfer::gpu::{GpuEngine, Paths, Workload};
use kvcache_transfer::{CopyEngine, Direction, Layout, Memory, Plan, Span};
use rand::seq::SliceRandom;

use super::arms::gbps;

/// One way of copying, in one direction or both. Two directions run at once, and split the pages
/// and the pool equally.
pub struct Arm {
    engines: Vec<(Direction, GpuEngine)>,
    layout: Arc<Layout>,
    pages: Vec<u32>,
    pool: Arc<Memory>,
}

impl Arm {
    pub fn new(
        paths: &Paths,
        directions: &[Direction],
        layout: Layout,
        pool: &Arc<Memory>,
    ) -> anyhow::Result<Self> {
        let engines = directions.iter().map(|&direction| Ok((direction, GpuEngine::new(paths)?)));
        let engines = engines.collect::<anyhow::Result<_>>()?;
        let pages = (0..layout.pages() as u32).collect();
        Ok(Self { engines, layout: layout.into(), pages, pool: Arc::clone(pool) })
    }

    pub fn gbps(&mut self) -> anyhow::Result<f64> {
        let plans = self.plans()?;
        let (bytes, started) = (plans.iter().map(Plan::bytes).sum::<usize>(), Instant::now());
        self.copy(plans)?;
        Ok(gbps(bytes, started))
    }

    /// How long the model's kernel takes while this arm copies without a break.
    pub fn time_beside(&mut self, model: &mut Workload) -> anyhow::Result<Duration> {
        let mut plans = self.plans()?;
        thread::scope(|scope| {
            let timed = scope.spawn(|| model.time());
            loop {
                self.copy(std::mem::take(&mut plans))?;
                if timed.is_finished() {
                    let time = timed.join().map_err(|_| anyhow!("the model's thread failed"))?;
                    return Ok(time?);
                }
                plans = self.plans()?;
            }
        })
    }

    fn plans(&mut self) -> anyhow::Result<Vec<Plan>> {
        self.pages.shuffle(&mut rand::rng());
        let share = self.pages.len() / self.engines.len();
        let len = share * self.layout.page_bytes();
        let plan = |(index, ((direction, _), pages)): (usize, (&(Direction, _), &[u32]))| {
            let span = Span { memory: Arc::clone(&self.pool), offset: index * len, len };
            Ok(Plan::new(*direction, Arc::clone(&self.layout), pages.to_vec(), vec![span])?)
        };
        self.engines.iter().zip(self.pages.chunks(share)).enumerate().map(plan).collect()
    }

    fn copy(&mut self, plans: Vec<Plan>) -> anyhow::Result<()> {
        let mut engines = self.engines.iter_mut().map(|(_, engine)| engine).zip(plans);
        thread::scope(|scope| {
            let here = engines.next();
            let other = engines.next().map(|(engine, plan)| scope.spawn(|| engine.run(plan, None)));
            here.map(|(engine, plan)| engine.run(plan, None)).transpose()?;
            let other = other.map(|thread| thread.join()).transpose();
            other.map_err(|_| anyhow!("a copy thread failed"))?.transpose()?;
            Ok(())
        })
    }
}
