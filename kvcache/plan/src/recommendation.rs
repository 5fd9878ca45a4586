//! Picks the smallest setting that is good enough.

use std::cmp::Ordering;

use serde::Serialize;

use crate::Point;

/// Times within this ratio count as equal, since the model is no more accurate than that.
const TOLERANCE: f64 = 1.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Statistic {
    Mean,
    P95,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Target {
    pub seconds: f64,
    pub statistic: Statistic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Offload,
    /// vLLM alone meets the target.
    OffloadNotNeeded,
    /// No setting is clearly better than vLLM alone.
    OffloadWillNotHelp,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Recommendation {
    pub verdict: Verdict,
    /// `None` without a target. If no setting meets the target, `point` is the smallest one whose
    /// time is near the best.
    pub meets_target: Option<bool>,
    pub point: Point,
    /// The best setting for vLLM alone.
    pub without_offload: Point,
}

/// "Smallest" compares the disk first, then DRAM, the HBM pool and vLLM's own cache. Returns `None`
/// if no point is for vLLM alone.
pub fn recommend(points: &[Point], target: Option<Target>) -> Option<Recommendation> {
    let statistic = target.map_or(Statistic::Mean, |target| target.statistic);
    let time = |point: &Point| match statistic {
        Statistic::Mean => point.prediction.ttft_seconds.mean,
        Statistic::P95 => point.prediction.ttft_seconds.p95,
    };
    let smallest_within = |seconds: f64| {
        let size = |Point { setting, .. }: &Point| {
            (setting.disk_bytes, setting.dram_bytes, setting.hbm_bytes, setting.engine)
        };
        let good = points.iter().filter(|point| time(point) <= seconds);
        good.min_by(|a, b| size(a).partial_cmp(&size(b)).unwrap_or(Ordering::Equal))
    };
    let alone = points.iter().filter(|point| point.setting.dram_bytes == 0);
    let without_offload = *alone.min_by(|a, b| time(a).total_cmp(&time(b)))?;
    let best = points.iter().map(time).fold(f64::INFINITY, f64::min);
    let meeting = target.and_then(|target| smallest_within(target.seconds));
    let point = *meeting.or_else(|| smallest_within(best * TOLERANCE))?;
    let verdict = match point.setting.dram_bytes {
        0 if time(&without_offload) <= best * TOLERANCE => Verdict::OffloadWillNotHelp,
        0 => Verdict::OffloadNotNeeded,
        _ => Verdict::Offload,
    };
    let meets_target = target.map(|_| meeting.is_some());
    Some(Recommendation { verdict, meets_target, point, without_offload })
}
