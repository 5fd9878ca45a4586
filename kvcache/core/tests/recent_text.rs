//! Finding a recent prompt's text behind another start.
#![cfg(test)]

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use kvcache_core::{RecentText, Recognition, Text};

struct Prompt {
    tokens: Vec<u32>,
    /// The hash of each whole block of 16 tokens, and of all before it.
    keys: Vec<u64>,
}

impl Text for Prompt {
    type Error = Infallible;

    fn tokens(&self) -> usize {
        self.tokens.len()
    }

    fn read(&self, part: Range<usize>, into: &mut Vec<u32>) -> Result<(), Infallible> {
        into.extend(&self.tokens[part]);
        Ok(())
    }

    fn prefix_hash(&self, position: usize) -> u32 {
        self.keys.get(position / 16).or(self.keys.last()).map_or(0, |&key| key as u32)
    }
}

/// A prompt of runs of tokens, each given as a seed and a length.
fn prompt(runs: &[(u64, usize)]) -> Prompt {
    let run = |&(seed, tokens)| {
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(move || random.u32(..50_000)).take(tokens)
    };
    let (tokens, mut hasher) = (Vec::from_iter(runs.iter().flat_map(run)), DefaultHasher::new());
    let keys = tokens.chunks_exact(16).map(|block| {
        block.hash(&mut hasher);
        hasher.finish()
    });
    Prompt { keys: keys.collect(), tokens }
}

fn second(first: &[(u64, usize)], next: &[(u64, usize)], hit: usize) -> Recognition {
    let mut recent = RecentText::new(0);
    let Ok(()) = recent.remember(b"salt", &prompt(first), hit);
    assert_eq!(recent.recognise(b"other", &prompt(next), hit), Ok(Recognition::Unknown));
    let Ok(found) = recent.recognise(b"salt", &prompt(next), hit);
    found
}

#[track_caller]
fn assert_moved(found: Recognition, changed: Range<usize>) -> usize {
    let Recognition::Moved { tokens, changed_tokens } = found else { panic!("{found:?}") };
    assert!(changed.contains(&changed_tokens), "{changed_tokens} is not in {changed:?}");
    tokens
}

#[test]
fn text_is_found_behind_a_start_of_any_other_length() {
    for length in [300, 5_000, 100_000] {
        for (before, now) in [(9, 9), (0, 1), (20, 3), (20, 0), (7, 33), (40, 41)] {
            let found = second(&[(1, before), (2, length)], &[(3, now), (2, length)], 0);
            assert!(assert_moved(found, now..now + 12) >= length * 3 / 4);
        }
    }
}

#[test]
fn a_change_is_measured_from_the_end_of_the_hit() {
    let around = |changed| [(1, 500), changed, (2, 4000)];
    assert_moved(second(&around((3, 10)), &around((4, 13)), 384), 129..129 + 32);
    assert_moved(second(&around((3, 10)), &around((4, 13)), 496), 17..29);
    assert_moved(second(&around((3, 700)), &around((4, 900)), 496), 904..904 + 256);
}

#[test]
fn only_a_prompt_that_is_mostly_known_counts() {
    let known = [(1, 5), (2, 10_000)];
    assert_eq!(second(&known, &[(3, 10_000)], 0), Recognition::Unknown);
    assert_eq!(second(&known, &[(3, 5), (2, 3_000), (4, 7_000)], 0), Recognition::Unknown);
    let tokens = assert_moved(second(&known, &[(3, 5), (2, 7_000), (4, 3_000)], 0), 5..17);
    assert!((5_700..7_600).contains(&tokens));
}

#[test]
fn common_phrases_in_another_order_are_not_the_same_text() {
    let (mut recent, mut random) = (RecentText::new(0), fastrand::Rng::with_seed(0));
    for _ in 0..200 {
        let phrases = Vec::from_iter((0..400).map(|_| (random.u64(..50), random.usize(10..20))));
        assert_eq!(recent.recognise(b"", &prompt(&phrases), 0), Ok(Recognition::Unknown));
        let Ok(()) = recent.remember(b"", &prompt(&phrases), 0);
    }
}

#[test]
fn the_placeholders_of_two_images_are_not_the_same_text() {
    let (mut recent, mut image) = (RecentText::new(0), prompt(&[(1, 5_000)]));
    image.tokens[10..].fill(7);
    let Ok(()) = recent.remember(b"", &image, 0);
    image.keys.fill(1);
    assert_eq!(recent.recognise(b"", &image, 0), Ok(Recognition::Unknown));
}

#[test]
fn the_same_start_is_no_change() {
    let found = second(&[(1, 5_000)], &[(1, 5_000)], 0);
    assert!(matches!(found, Recognition::Repeated { tokens: 4_000.. }), "{found:?}");
}

#[test]
fn short_prompts_and_starts_past_the_end_are_unknown() {
    for length in 0..100 {
        for start in [0, length / 2, length, usize::MAX] {
            assert_eq!(second(&[(1, 1), (2, length)], &[(2, length)], start), Recognition::Unknown);
        }
    }
}
