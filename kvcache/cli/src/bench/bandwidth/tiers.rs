//! Measures one tier through the daemon: its stores, its loads at each number of threads and queue
//! depth, and its single loads of each size.

use std::iter::successors;
use std::time::Duration;

use anyhow::Context;
use kvcache_transfer::gpu::Paths;
use serde::Serialize;

use super::loads::Pass;
use super::options::Options;
use super::prompts::{Prompts, Sizes};
use super::rig::{Proof, Rig, Tier};
use super::rounds::Rounds;
use super::samples::{Samples, Series, Timing, speed};
use super::scratch::Place;
use crate::Launcher;
use crate::bench::host;
use crate::bench::stats::{Estimate, Latency};

/// The times for each tier, unless the number of samples is given.
const STORE_BUDGET: Duration = Duration::from_secs(1);
const LOAD_BUDGET: Duration = Duration::from_secs(6);
/// Each single load is this many times as large as the one before.
const SIZE_FACTOR: usize = 4;

/// The speeds are medians, in 10^9 bytes a second.
#[derive(Serialize)]
pub struct Study {
    pub tier: &'static str,
    /// For a lower tier, where it is and how the daemon reaches it.
    pub location: Option<String>,
    #[serde(flatten)]
    pub sizes: Sizes,
    /// The speed of the longest single load.
    pub load_gbps: f64,
    /// The time of a single load of one block.
    pub load_seconds: f64,
    /// The speed of the fastest point of the sweep.
    pub peak_load_gbps: f64,
    /// An HBM tier has no stores, since loads fill it.
    pub store_gbps: Option<f64>,
    pub sweep: Vec<Point>,
    pub single_loads: Vec<Point>,
    pub proof: Proof,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Point {
    /// A GPU copies without threads.
    pub threads: Option<usize>,
    pub queue_depth: usize,
    pub load_bytes: usize,
    pub gbps: Estimate,
    pub passes: usize,
    pub latency_seconds: Latency,
}

/// One arm of the comparison. Without `long_blocks`, it loads all the short prompts.
#[derive(Clone, Copy)]
struct Case {
    rank: usize,
    depth: usize,
    long_blocks: Option<usize>,
}

pub struct Bench<'a> {
    pub launcher: &'a Launcher,
    pub options: &'a Options,
    pub sizes: Sizes,
    pub gpu: Option<&'a Paths>,
}

impl Bench<'_> {
    pub fn study(&self, tier: &Tier, samples: &mut Samples) -> anyhow::Result<Study> {
        let mut study = || {
            let prompts = Prompts::new(self.sizes, self.gpu.map(Paths::device))?;
            let threads = self.options.thread_counts();
            let mut rig = Rig::start(self.launcher, tier, &prompts, &threads, self.gpu)?;
            let study = self.measure(&mut rig, tier, &prompts, samples)?;
            rig.finish().map(|()| study)
        };
        study().with_context(|| format!("cannot measure the {} tier", tier.name()))
    }

    fn measure(
        &self,
        rig: &mut Rig,
        tier: &Tier,
        prompts: &Prompts,
        samples: &mut Samples,
    ) -> anyhow::Result<Study> {
        let (name, long) = (tier.name(), prompts.long(self.sizes.blocks));
        let all = [prompts.short(), vec![long]].concat();
        rig.store(&all)?;
        let warnings = self.gpu.map(|paths| rig.warm_up_gpu(&all, paths.may_pin()));
        let mut warnings = warnings.transpose()?.unwrap_or_default();
        let (widest, page_bytes) = (rig.ranks.len() - 1, self.sizes.page_bytes as u64);
        let series = Series { tier: name, page_bytes, timed: "pass", ..Series::default() };
        let mut store_gbps = None;
        if !matches!(tier, Tier::Hbm) {
            let stores = self.time_stores(rig, name, prompts)?;
            let (experiment, direction, threads) = ("stores", "store", rig.ranks[widest].0);
            samples.add(Series { experiment, direction, threads, ..series.clone() }, &stores);
            store_gbps = Some(speed(&stores).median);
            rig.store(&[long])?;
        }

        let (mut sweep, mut single_loads) = (Vec::new(), Vec::new());
        for (case, passes) in self.time_loads(rig, name, prompts)? {
            let (threads, queue_depth) = (rig.ranks[case.rank].0, case.depth);
            let (wholes, loads): (Vec<_>, Vec<_>) =
                passes.into_iter().map(|pass| (pass.whole, pass.loads)).unzip();
            let point = Point {
                threads,
                queue_depth,
                load_bytes: case.long_blocks.unwrap_or(self.sizes.load_blocks)
                    * self.sizes.block_bytes,
                gbps: speed(&wholes),
                passes: wholes.len(),
                latency_seconds: Latency::of(
                    loads.iter().flatten().map(|one| one.seconds).collect(),
                ),
            };
            let (direction, queue_depth) = ("load", Some(queue_depth));
            let series = Series { direction, threads, queue_depth, ..series.clone() };
            if case.long_blocks.is_some() {
                single_loads.push(point);
                samples
                    .add(Series { experiment: "single loads", timed: "load", ..series }, &wholes);
            } else {
                sweep.push(point);
                samples.add(Series { experiment: "sweep", ..series.clone() }, &wholes);
                samples.add_rounds(Series { experiment: "sweep", timed: "load", ..series }, loads);
            }
        }
        if rig.proof.device_bytes.is_some_and(|bytes| bytes < rig.proof.loaded_bytes) {
            let doubt = "the kernel did not count every read as coming from storage, so the file \
                         system may have served some from a cache of its own";
            warnings.push(doubt.into());
        }
        Ok(Study {
            tier: name,
            location: locate(rig, tier)?,
            sizes: self.sizes,
            load_gbps: single_loads[single_loads.len() - 1].gbps.median,
            load_seconds: single_loads[0].latency_seconds.p50,
            peak_load_gbps: sweep.iter().map(|point| point.gbps.median).fold(0.0, f64::max),
            store_gbps,
            sweep,
            single_loads,
            proof: rig.proof,
            warnings,
        })
    }

    /// Leaves the short prompts in the tier.
    fn time_stores(&self, rig: &Rig, tier: &str, prompts: &Prompts) -> anyhow::Result<Vec<Timing>> {
        let (short, mut timings) = (prompts.short(), Vec::new());
        let rounds = Rounds { warm_ups: 1, samples: self.options.samples, budget: STORE_BUDGET };
        rounds.run(format!("stores to {tier}"), |round| {
            rig.prepare_to_store_again()?;
            timings.extend(round.is_kept.then_some(rig.store(&short)?));
            Ok(())
        })?;
        Ok(timings)
    }

    fn time_loads(
        &self,
        rig: &mut Rig,
        tier: &str,
        prompts: &Prompts,
    ) -> anyhow::Result<Vec<(Case, Vec<Pass>)>> {
        let (ranks, all_blocks, short) = (rig.ranks.len(), self.sizes.blocks, prompts.short());
        let sweep = (0..ranks).flat_map(|rank| {
            let depths = self.options.queue_depths().into_iter();
            depths.map(move |depth| Case { rank, depth, long_blocks: None })
        });
        let next =
            |&blocks: &usize| (blocks < all_blocks).then(|| all_blocks.min(blocks * SIZE_FACTOR));
        let single = |blocks| Case { rank: ranks - 1, depth: 1, long_blocks: Some(blocks) };
        let cases = sweep.chain(successors(Some(1), next).map(single));
        let mut arms = Vec::from_iter(cases.map(|case| (case, Vec::new())));
        // A GPU has no sweep of threads, and has a second tier to measure.
        let budget = if self.gpu.is_some() { LOAD_BUDGET / 2 } else { LOAD_BUDGET };
        let rounds = Rounds { warm_ups: 1, samples: self.options.samples, budget };
        rounds.run(format!("loads from {tier}"), |round| {
            for arm in round.turns(arms.len()) {
                let (Case { rank, depth, long_blocks }, passes) = &mut arms[arm];
                let long = long_blocks.map(|blocks| [prompts.long(blocks)]);
                let loaded = long.as_ref().map_or(&short[..], |long| long);
                // Wiping and comparing would disturb the CPU's caches, so only the warm-up does it.
                let verify = !round.is_kept && long_blocks.is_none_or(|own| own == all_blocks);
                passes.extend(round.is_kept.then_some(rig.load(*rank, loaded, *depth, verify)?));
            }
            Ok(())
        })?;
        Ok(arms)
    }
}

fn locate(rig: &Rig, tier: &Tier) -> anyhow::Result<Option<String>> {
    let Tier::Lower(place) = tier else { return Ok(None) };
    let location = rig.location()?;
    let Place::Disk(folder) = place else { return Ok(Some(location)) };
    // The daemon's text names the temporary folder, and then its I/O method in brackets.
    let method = location.rsplit('(').next().unwrap_or_default().trim_end_matches(')');
    let mount = host::mount_of(folder).map(|own| format!("{} on {}, ", own.kind, own.device));
    Ok(Some(format!("{} ({}{method})", folder.display(), mount.unwrap_or_default())))
}
