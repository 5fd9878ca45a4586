//! A survival model of reuse: learns how likely a block is to be reused at each age, and computes
//! its score from that.
//!
//! The *hazard* at an age is the rate of reuse among blocks that reach that age unused. It is
//! modelled as a base curve over age, times one curve for each of the block's features. Each curve
//! is fitted as the reuses observed over the reuses expected without that curve, and is shrunk
//! towards a prior where there are few observations.

use std::array::from_fn;
use std::collections::VecDeque;

use super::features::{FEATURE_COUNT, FeatureValues, VALUE_COUNT};
use super::ranking::Score;

/// Ages fall into bins on a log scale, with two bins for each doubling.
const AGE_BINS: usize = 48;
pub(super) const SAMPLES_MAX: usize = 1 << 14;
/// Training is spread over many lookups, so that no one lookup waits for a whole pass.
const SAMPLES_PER_STEP: usize = 128;
/// A reuse at the very start of a bin must still count as some time spent in that bin.
const BIN_SHARE_MIN: f32 = 0.05;

/// Before any reuse is observed the hazard is the same in every bin, which ranks blocks as LRU
/// does.
const BASE: Prior = Prior { mean: 1e-3, mean_strength: 0.1, bin_strength: 0.002, smoothing: 0.1 };
const FACTOR: Prior = Prior { mean: 1.0, mean_strength: 96.0, bin_strength: 32.0, smoothing: 0.65 };

/// One value for each bin of age.
type Curve = [f32; AGE_BINS];

/// One block, observed from the age `from` until it was reused or the observation ended. Both ages
/// are in bins, and `until` is `None` while the observation goes on.
#[derive(Clone, Copy, Debug)]
struct Sample {
    features: FeatureValues,
    weight: f32,
    last_used: u64,
    from: f32,
    until: Option<f32>,
    reused: bool,
}

/// A training pass in progress, which fits the curves of one feature.
#[derive(Debug)]
struct Fit {
    feature: usize,
    next_sample: u64,
    samples: usize,
    weight: f32,
    /// The weighted reuses that were observed, for each of the feature's values.
    observed: [Curve; VALUE_COUNT],
    /// The weighted time spent in each bin, scaled by the curves of the other features.
    expected: [Curve; VALUE_COUNT],
}

impl Fit {
    fn new(feature: usize) -> Self {
        let zeros = [[0.0; AGE_BINS]; VALUE_COUNT];
        Self { feature, next_sample: 0, samples: 0, weight: 0.0, observed: zeros, expected: zeros }
    }
}

#[derive(Debug)]
pub(super) struct HazardModel {
    samples: VecDeque<Sample>,
    /// Samples are numbered from the start. This is the number of the oldest one still kept.
    first_sample: u64,
    base: Curve,
    /// The curve that multiplies `base`, for each value of each feature.
    factors: Box<[[Curve; VALUE_COUNT]; FEATURE_COUNT]>,
    fit: Box<Fit>,
}

impl Default for HazardModel {
    fn default() -> Self {
        Self {
            samples: VecDeque::new(),
            first_sample: 0,
            base: [BASE.mean; AGE_BINS],
            factors: Box::new([[[FACTOR.mean; AGE_BINS]; VALUE_COUNT]; FEATURE_COUNT]),
            fit: Box::new(Fit::new(0)),
        }
    }
}

impl HazardModel {
    /// Starts to observe one block that stands for a run of `blocks`. Returns the sample's number.
    pub fn start_sample(
        &mut self,
        features: FeatureValues,
        blocks: usize,
        last_used: u64,
        now: u64,
    ) -> u64 {
        if self.samples.len() == SAMPLES_MAX {
            self.samples.pop_front();
            self.first_sample += 1;
        }
        // A long run gives many hits at once but is still one observation, so its weight is between
        // the two.
        let (weight, from) = ((blocks as f32).sqrt(), age_in_bins(now - last_used));
        let sample = Sample { features, weight, last_used, from, until: None, reused: false };
        self.samples.push_back(sample);
        self.first_sample + self.samples.len() as u64 - 1
    }

    /// Does nothing if the sample has been dropped to make room for newer ones.
    pub fn end_sample(&mut self, sample: u64, now: u64, reused: bool) {
        let index = sample.checked_sub(self.first_sample);
        if let Some(sample) = index.and_then(|index| self.samples.get_mut(index as usize)) {
            (sample.until, sample.reused) = (Some(age_in_bins(now - sample.last_used)), reused);
        }
    }

    /// The expected hits for each tick in the pool, maximised over how much longer the block is
    /// kept. This is its Gittins index.
    pub fn score(&self, features: &FeatureValues, age: u64) -> Score {
        let mut hazards = self.base;
        self.apply_factors(&mut hazards, features, None);
        let age = age_in_bins(age);
        let (mut survival, mut hits, mut ticks, mut best) = (1.0, 0.0, 0.0, 0f32);
        let mut share = 1.0 - age.fract();
        for (bin, hazard) in hazards.into_iter().enumerate().skip(age as usize) {
            let x = hazard * share;
            // This approximates the mean of exp(-x) over the bin.
            let mean_survival = (1.0 + x / 2.0) / (1.0 + x + x * x / 2.0);
            hits += survival * mean_survival * x;
            ticks += survival * mean_survival * share * bin_ticks(bin);
            if hits > best * ticks {
                best = hits / ticks;
            }
            (survival, share) = (survival * (1.0 - mean_survival * x).max(0.0), 1.0);
            // No later bin can raise the ratio, even with a certain hit.
            if hits + survival <= best * ticks {
                break;
            }
        }
        Score::new(best)
    }

    /// Adds a few samples to the current pass. Each pass refits the base curve and one feature, and
    /// the features take turns.
    pub fn train_step(&mut self, now: u64) {
        let start = self.fit.next_sample.saturating_sub(self.first_sample) as usize;
        let end = self.samples.len().min(start + SAMPLES_PER_STEP);
        for sample in self.samples.range(start..end) {
            let value = usize::from(sample.features[self.fit.feature]);
            let mut until = sample.until.unwrap_or_else(|| age_in_bins(now - sample.last_used));
            if sample.reused {
                self.fit.observed[value][until as usize] += sample.weight;
                until += (1.0 - until.fract()) * BIN_SHARE_MIN;
            }
            let share = |bin: f32| (until.min(bin + 1.0) - sample.from.max(bin)).max(0.0);
            let mut expected: Curve = from_fn(|bin| share(bin as f32) * sample.weight);
            self.apply_factors(&mut expected, &sample.features, Some(self.fit.feature));
            self.fit.expected[value].iter_mut().zip(expected).for_each(|(sum, x)| *sum += x);
            self.fit.weight += sample.weight;
        }
        self.fit.samples += end - start;
        self.fit.next_sample = self.first_sample + end as u64;
        if end == self.samples.len() && self.fit.samples > 0 {
            self.finish_fit();
        }
    }

    fn finish_fit(&mut self) {
        let Fit { feature, samples, weight, observed, expected, .. } = &mut *self.fit;
        // The priors are in numbers of reuses, so scale the weights to a mean of 1.
        let unit = [*samples as f32 / *weight; AGE_BINS];
        observed.iter_mut().chain(&mut *expected).for_each(|curve| scale(curve, &unit));
        let factors = &mut self.factors[*feature];
        self.base = BASE.ratio(
            &from_fn(|bin| observed.iter().map(|curve| curve[bin]).sum()),
            &from_fn(|bin| expected.iter().zip(&*factors).map(|(e, f)| e[bin] * f[bin]).sum()),
        );
        for ((factor, observed), expected) in factors.iter_mut().zip(observed).zip(expected) {
            scale(expected, &self.base);
            *factor = FACTOR.ratio(observed, expected);
        }
        *self.fit = Fit::new((*feature + 1) % FEATURE_COUNT);
    }

    fn apply_factors(&self, curve: &mut Curve, features: &FeatureValues, except: Option<usize>) {
        for feature in (0..FEATURE_COUNT).filter(|&feature| Some(feature) != except) {
            scale(curve, &self.factors[feature][usize::from(features[feature])]);
        }
    }
}

/// What a curve is assumed to be where few reuses have been observed.
struct Prior {
    mean: f32,
    /// How many reuses it takes to move the curve's mean halfway from the prior to the data.
    mean_strength: f32,
    /// How many reuses it takes to move one bin halfway from the curve's mean to its own data.
    bin_strength: f32,
    /// The weight of a bin's data in each neighbouring bin.
    smoothing: f32,
}

impl Prior {
    /// The curve of `observed` over `expected`, smoothed and shrunk towards the prior.
    fn ratio(&self, observed: &Curve, expected: &Curve) -> Curve {
        let shrink = |mean: f32, strength: f32, observed: f32, expected: f32| {
            (observed + strength) / (expected + strength / mean)
        };
        let mean =
            shrink(self.mean, self.mean_strength, observed.iter().sum(), expected.iter().sum());
        let (observed, expected) = (self.smoothed(observed), self.smoothed(expected));
        from_fn(|bin| shrink(mean, self.bin_strength, observed[bin], expected[bin]))
    }

    fn smoothed(&self, curve: &Curve) -> Curve {
        let (mut result, mut before, mut after) = (*curve, 0.0, 0.0);
        for bin in 1..AGE_BINS {
            before = (before + curve[bin - 1]) * self.smoothing;
            after = (after + curve[AGE_BINS - bin]) * self.smoothing;
            result[bin] += before;
            result[AGE_BINS - 1 - bin] += after;
        }
        result
    }
}

/// Converts an age in ticks to a bin and a fraction of it. The bins start where `age + 1` is 1,
/// 1.5, 2, 3, 4, 6, 8 and so on: a float's bits are a piecewise linear log2.
fn age_in_bins(age: u64) -> f32 {
    let octaves = ((age as f32 + 1.0).to_bits() - 1f32.to_bits()) as f32 / (1 << 23) as f32;
    (2.0 * octaves).min(AGE_BINS as f32 - 0.5)
}

/// The width of a bin.
fn bin_ticks(bin: usize) -> f32 {
    (1u32 << (bin / 2)) as f32 / 2.0
}

fn scale(curve: &mut Curve, by: &Curve) {
    curve.iter_mut().zip(by).for_each(|(value, by)| *value *= by);
}
