//! Notices when a prompt repeats the text of a recent one behind a start that differs.
//!
//! It keeps the hashes of short runs of tokens, sampled at a fixed stride. To look a place up, it
//! tries every shift within one stride, so it finds text that has moved by any number of tokens. It
//! therefore reads only a fifth of a prompt. Its memory is fixed: a new hash replaces an old one.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::quality::FixedState;

/// A run is long enough that ordinary text seldom repeats it by chance.
const RUN_TOKENS: usize = 12;
const STRIDE: usize = 64;
/// Just after a hit's end, runs are sampled more densely, to show how much of the start changes.
const DENSE_STRIDE: usize = 4;
const DENSE_TOKENS: usize = 128;
const PLACES_MAX: usize = 16;
/// This is 4 MiB, and the runs of about sixteen million tokens.
const ENTRIES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    run: u64,
    position: u32,
    /// A hash of all that came before the run in its prompt.
    prefix: u32,
}

/// A run of the present prompt that an earlier prompt had.
#[derive(Clone, Copy, Debug)]
struct Known {
    position: usize,
    has_same_position: bool,
    has_same_prefix: bool,
}

/// A prompt, which is read only in parts.
pub trait Text {
    type Error;

    fn tokens(&self) -> usize;
    fn read(&self, part: Range<usize>, into: &mut Vec<u32>) -> Result<(), Self::Error>;
    /// A hash of the tokens before `position`. It may cover some later ones too, up to a block.
    fn prefix_hash(&self, position: usize) -> u32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recognition {
    Unknown,
    /// Most of it was seen lately, after the same start.
    Repeated {
        tokens: usize,
    },
    /// Most of it was seen lately, but its first `changed_tokens` were not.
    Moved {
        tokens: usize,
        changed_tokens: usize,
    },
}

#[derive(Debug)]
pub struct RecentText {
    entries: Vec<Entry>,
    hasher: FixedState,
}

impl RecentText {
    /// With a secret `seed`, nobody can make runs collide on purpose.
    pub fn new(seed: u64) -> Self {
        Self { entries: vec![Entry::default(); ENTRIES], hasher: FixedState::with_seed(seed) }
    }

    /// Compares the text from `start` on with earlier texts of the same `scope`, and no others.
    pub fn recognise<T: Text>(
        &self,
        scope: &[u8],
        text: &T,
        start: usize,
    ) -> Result<Recognition, T::Error> {
        let (scope, tokens) = (self.hasher.hash_one(scope), text.tokens().saturating_sub(start));
        let span = tokens.saturating_sub(RUN_TOKENS - 1);
        let places = (span / STRIDE).min(PLACES_MAX);
        let (mut repeated, mut moved) = (0, Vec::new());
        for place in 0..places {
            // Each place is in the middle of the share of the text that it stands for.
            let first = start + span * (2 * place + 1) / (2 * places) - STRIDE / 2;
            let known = self.known_runs(scope, text, first..first + STRIDE)?;
            // Text that repeats itself is known at many places, of which one may be its own.
            if known.iter().any(|run| run.has_same_prefix) {
                repeated += 1;
            } else {
                moved.extend(known.first().map(|run| run.position));
            }
        }
        if 2 * repeated > places {
            return Ok(Recognition::Repeated { tokens: tokens * repeated / places });
        }
        if 2 * moved.len() <= places.max(2) {
            return Ok(Recognition::Unknown);
        }
        let changed_tokens = (self.end_of_change(scope, text, start..moved[0])? - start).max(1);
        Ok(Recognition::Moved { tokens: tokens * moved.len() / places, changed_tokens })
    }

    /// `start` is where its hit ended.
    pub fn remember<T: Text>(
        &mut self,
        scope: &[u8],
        text: &T,
        start: usize,
    ) -> Result<(), T::Error> {
        let scope = self.hasher.hash_one(scope);
        let end = text.tokens().saturating_sub(RUN_TOKENS - 1);
        let dense = (start..end.min(start.saturating_add(DENSE_TOKENS))).step_by(DENSE_STRIDE);
        let mut run = Vec::with_capacity(RUN_TOKENS);
        let sample = |position| {
            run.clear();
            text.read(position..position + RUN_TOKENS, &mut run)?;
            let (run, prefix) =
                (self.hasher.hash_one((scope, &run[..])), text.prefix_hash(position));
            Ok(Entry { run, position: position as u32, prefix })
        };
        let samples: Vec<_> =
            (0..end).step_by(STRIDE).chain(dense).map(sample).collect::<Result<_, _>>()?;
        // The writes come last, so that the CPU can overlap their cache misses.
        samples.into_iter().for_each(|entry| self.entries[entry.run as usize % ENTRIES] = entry);
        Ok(())
    }

    /// Where the known text resumes. `within` starts at a hit's end, and ends at a known run.
    fn end_of_change<T: Text>(
        &self,
        scope: u64,
        text: &T,
        within: Range<usize>,
    ) -> Result<usize, T::Error> {
        let Range { start: mut unknown, end: mut known } = within;
        // A hit ends with a whole block, so the change can begin some tokens later.
        for run in self.known_runs(scope, text, unknown..known.min(unknown + DENSE_TOKENS))? {
            if run.has_same_position && run.position == unknown {
                unknown = known.min(unknown + DENSE_STRIDE);
            }
        }
        while known - unknown > DENSE_TOKENS {
            let middle = (unknown + known - STRIDE) / 2;
            match self.known_runs(scope, text, middle..middle + STRIDE)?.first() {
                Some(run) => known = run.position,
                None => unknown = middle + STRIDE,
            }
        }
        Ok(self.known_runs(scope, text, unknown..known)?.first().map_or(known, |run| run.position))
    }

    fn known_runs<T: Text>(
        &self,
        scope: u64,
        text: &T,
        positions: Range<usize>,
    ) -> Result<Vec<Known>, T::Error> {
        let mut tokens = Vec::with_capacity(positions.len() + RUN_TOKENS);
        text.read(positions.start..positions.end + RUN_TOKENS - 1, &mut tokens)?;
        let known = positions.zip(tokens.windows(RUN_TOKENS)).filter_map(|(position, run)| {
            // One token over and over is no sign of the same text: it stands in for any image.
            run.iter().find(|&token| *token != run[0])?;
            let run = self.hasher.hash_one((scope, run));
            let entry = Some(self.entries[run as usize % ENTRIES]).filter(|own| own.run == run)?;
            let has_same_position = entry.position == position as u32;
            let has_same_prefix = has_same_position && entry.prefix == text.prefix_hash(position);
            Some(Known { position, has_same_position, has_same_prefix })
        });
        Ok(known.collect())
    }
}
