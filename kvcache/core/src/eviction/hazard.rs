//! Learns how likely a block is to come back at each age, and from that what it is worth.
//!
//! The hazard at an age is a base curve times one curve for each of the block's traits. A curve is
//! the returns seen over the returns expected without it, drawn to its mean where there are few.

use std::array::from_fn;
use std::collections::VecDeque;

use super::habits::{TRAITS, Traits, VALUES};
use super::ranking::Worth;

/// Two bands of age for each doubling.
const BANDS: usize = 48;
pub(super) const SAMPLES_MAX: usize = 1 << 14;
/// A fit is spread over many lookups, so that none of them waits for it.
const SAMPLES_PER_STEP: usize = 128;
/// A return at the very start of a band still shows that the band was reached.
const LEAST_SHARE_OF_BAND: f32 = 0.05;

/// With no returns seen the hazard is the same in each band, which ranks as LRU does.
const BASE: Prior = Prior { mean: 1e-3, mean_returns: 0.1, band_returns: 0.002, blur: 0.1 };
const FACTOR: Prior = Prior { mean: 1.0, mean_returns: 96.0, band_returns: 32.0, blur: 0.65 };

type Curve = [f32; BANDS];

/// A block that was watched from age `from`, until it came back or watching stopped.
#[derive(Clone, Copy, Debug)]
struct Sample {
    traits: Traits,
    weight: f32,
    used: u64,
    from: f32,
    until: Option<f32>,
    returned: bool,
}

/// The sums, so far, for each value of the trait that is being fitted.
#[derive(Debug)]
struct Fit {
    of_trait: usize,
    next_sample: u64,
    samples: usize,
    weight: f32,
    seen: [Curve; VALUES],
    expected: [Curve; VALUES],
}

impl Fit {
    fn new(of_trait: usize) -> Self {
        let zeros = [[0.0; BANDS]; VALUES];
        Self { of_trait, next_sample: 0, samples: 0, weight: 0.0, seen: zeros, expected: zeros }
    }
}

#[derive(Debug)]
pub(super) struct Hazard {
    samples: VecDeque<Sample>,
    /// The number of the first of `samples`.
    first_sample: u64,
    base: Curve,
    factors: Box<[[Curve; VALUES]; TRAITS]>,
    fit: Box<Fit>,
}

impl Default for Hazard {
    fn default() -> Self {
        Self {
            samples: VecDeque::new(),
            first_sample: 0,
            base: [BASE.mean; BANDS],
            factors: Box::new([[[FACTOR.mean; BANDS]; VALUES]; TRAITS]),
            fit: Box::new(Fit::new(0)),
        }
    }
}

impl Hazard {
    /// Starts to watch one of `blocks` that were last used at `used`. Returns the sample's number.
    pub fn watch(&mut self, traits: Traits, blocks: usize, used: u64, now: u64) -> u64 {
        if self.samples.len() == SAMPLES_MAX {
            self.samples.pop_front();
            self.first_sample += 1;
        }
        // A long stretch is many hits at once, but still only one piece of evidence.
        let (weight, from) = ((blocks as f32).sqrt(), in_bands(now - used));
        self.samples.push_back(Sample { traits, weight, used, from, until: None, returned: false });
        self.first_sample + self.samples.len() as u64 - 1
    }

    pub fn stop_watching(&mut self, sample: u64, now: u64, returned: bool) {
        let index = sample.checked_sub(self.first_sample);
        if let Some(sample) = index.and_then(|index| self.samples.get_mut(index as usize)) {
            (sample.until, sample.returned) = (Some(in_bands(now - sample.used)), returned);
        }
    }

    /// Hits for each tick in the pool, if the block is kept for the best length of time.
    pub fn worth(&self, traits: &Traits, age: u64) -> Worth {
        let mut hazards = self.base;
        self.apply_factors(&mut hazards, traits, None);
        let age = in_bands(age);
        let (mut waiting, mut hits, mut ticks, mut best) = (1.0, 0.0, 0.0, 0f32);
        let mut share = 1.0 - age.fract();
        for (band, hazard) in hazards.into_iter().enumerate().skip(age as usize) {
            let x = hazard * share;
            // The mean of exp(-x) over the band, near enough.
            let staying = (1.0 + x / 2.0) / (1.0 + x + x * x / 2.0);
            hits += waiting * staying * x;
            ticks += waiting * staying * share * band_ticks(band);
            if hits > best * ticks {
                best = hits / ticks;
            }
            (waiting, share) = (waiting * (1.0 - staying * x).max(0.0), 1.0);
            // No later band can raise the ratio, even with a certain hit.
            if hits + waiting <= best * ticks {
                break;
            }
        }
        Worth::new(best)
    }

    /// Takes one step of fitting the base and one trait, and then the base and the next.
    pub fn learn(&mut self, now: u64) {
        let start = self.fit.next_sample.saturating_sub(self.first_sample) as usize;
        let end = self.samples.len().min(start + SAMPLES_PER_STEP);
        for sample in self.samples.range(start..end) {
            let value = usize::from(sample.traits[self.fit.of_trait]);
            let mut until = sample.until.unwrap_or_else(|| in_bands(now - sample.used));
            if sample.returned {
                self.fit.seen[value][until as usize] += sample.weight;
                until += (1.0 - until.fract()) * LEAST_SHARE_OF_BAND;
            }
            let share = |band: f32| (until.min(band + 1.0) - sample.from.max(band)).max(0.0);
            let mut expected: Curve = from_fn(|band| share(band as f32) * sample.weight);
            self.apply_factors(&mut expected, &sample.traits, Some(self.fit.of_trait));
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
        let Fit { of_trait, samples, weight, seen, expected, .. } = &mut *self.fit;
        // A prior counts returns, so the mean sample must weigh 1.
        let unit = [*samples as f32 / *weight; BANDS];
        seen.iter_mut().chain(&mut *expected).for_each(|curve| scale(curve, &unit));
        let factors = &mut self.factors[*of_trait];
        self.base = BASE.ratio(
            &from_fn(|band| seen.iter().map(|curve| curve[band]).sum()),
            &from_fn(|band| expected.iter().zip(&*factors).map(|(e, f)| e[band] * f[band]).sum()),
        );
        for ((factor, seen), expected) in factors.iter_mut().zip(seen).zip(expected) {
            scale(expected, &self.base);
            *factor = FACTOR.ratio(seen, expected);
        }
        *self.fit = Fit::new((*of_trait + 1) % TRAITS);
    }

    fn apply_factors(&self, curve: &mut Curve, traits: &Traits, except: Option<usize>) {
        for of_trait in (0..TRAITS).filter(|&of_trait| Some(of_trait) != except) {
            scale(curve, &self.factors[of_trait][usize::from(traits[of_trait])]);
        }
    }
}

/// What a curve is taken to be where few returns have been seen.
struct Prior {
    mean: f32,
    /// How many returns it takes to move the curve's mean halfway, and one band from that mean.
    mean_returns: f32,
    band_returns: f32,
    /// How much a band counts in the next.
    blur: f32,
}

impl Prior {
    fn ratio(&self, seen: &Curve, expected: &Curve) -> Curve {
        let towards = |mean: f32, returns: f32, seen: f32, expected: f32| {
            (seen + returns) / (expected + returns / mean)
        };
        let mean = towards(self.mean, self.mean_returns, seen.iter().sum(), expected.iter().sum());
        let (seen, expected) = (self.blurred(seen), self.blurred(expected));
        from_fn(|band| towards(mean, self.band_returns, seen[band], expected[band]))
    }

    fn blurred(&self, curve: &Curve) -> Curve {
        let (mut result, mut before, mut after) = (*curve, 0.0, 0.0);
        for band in 1..BANDS {
            before = (before + curve[band - 1]) * self.blur;
            after = (after + curve[BANDS - band]) * self.blur;
            result[band] += before;
            result[BANDS - 1 - band] += after;
        }
        result
    }
}

/// An age as a band and a fraction of it. Plus one, the bands start at 1, 1.5, 2, 3, 4, 6, 8...
fn in_bands(age: u64) -> f32 {
    let octaves = ((age as f32 + 1.0).to_bits() - 1f32.to_bits()) as f32 / (1 << 23) as f32;
    (2.0 * octaves).min(BANDS as f32 - 0.5)
}

fn band_ticks(band: usize) -> f32 {
    (1u32 << (band / 2)) as f32 / 2.0
}

fn scale(curve: &mut Curve, by: &Curve) {
    curve.iter_mut().zip(by).for_each(|(value, by)| *value *= by);
}
