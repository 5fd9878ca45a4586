//! Finds the fastest host kernel for each direction and length of run, once in each process.
//!
//! The kernels take turns on the first real copies, and are timed there. A benchmark on scratch
//! memory would need more memory than the CPU's caches hold, and faulting that in takes longer than
//! the whole trial does.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::{Direction, Kernel, Layout};

/// Run lengths are grouped by powers of two. Outside this range, the length does not affect the
/// choice.
const RUN_BITS_MIN: usize = 10;
const RUN_BITS_MAX: usize = 20;
/// A shorter copy is not timed, since its start-up cost would dominate.
const SAMPLE_BYTES_MIN: usize = 256 << 10;
/// The trial's length, summed over all threads. It wastes little, since the bytes had to be copied
/// anyway.
const TRIAL_TIME: Duration = Duration::from_millis(80);
const SAMPLES_MIN: usize = 3;
/// `memcpy` leaves its writes in the caches, so part of its cost falls on whatever runs next.
const MEMCPY_HANDICAP: f64 = 0.85;

static TUNERS: [[Tuner; RUN_BITS_MAX - RUN_BITS_MIN + 1]; 2] =
    [const { [const { Tuner::new() }; _] }; _];

#[derive(Debug)]
pub struct Tuner {
    chosen: OnceLock<Kernel>,
    trial: Mutex<Option<Trial>>,
}

impl Tuner {
    const fn new() -> Self {
        Self { chosen: OnceLock::new(), trial: Mutex::new(None) }
    }

    pub fn of(direction: Direction, layout: &Layout) -> &'static Self {
        let run_bytes = layout.page_bytes() / layout.run_bytes().len();
        let bits = (run_bytes.ilog2() as usize).clamp(RUN_BITS_MIN, RUN_BITS_MAX);
        &TUNERS[direction as usize][bits - RUN_BITS_MIN]
    }

    /// The winning kernel, or `None` while the trial is still running.
    pub fn chosen(&self) -> Option<Kernel> {
        self.chosen.get().copied()
    }

    pub(crate) fn run(&self, bytes: usize, copy: impl FnOnce(Kernel)) {
        if let Some(kernel) = self.chosen() {
            return copy(kernel);
        }
        if bytes < SAMPLE_BYTES_MIN {
            return copy(self.with_trial(|trial| trial.leader()));
        }
        let (turn, kernel) = self.with_trial(Trial::next_turn);
        let started = Instant::now();
        copy(kernel);
        let time = started.elapsed();
        if let Some(winner) = self.with_trial(|trial| trial.record(turn, bytes, time)) {
            let _ = self.chosen.set(winner);
        }
    }

    fn with_trial<T>(&self, act: impl FnOnce(&mut Trial) -> T) -> T {
        let mut trial = self.trial.lock().unwrap_or_else(PoisonError::into_inner);
        act(trial.get_or_insert_with(|| Trial::new(Kernel::available())))
    }
}

#[derive(Debug)]
struct Trial {
    /// Each kernel, and the sorted rates of its copies in bytes a second.
    kernels: Vec<(Kernel, Vec<f64>)>,
    turns: usize,
    time: Duration,
}

impl Trial {
    fn new(kernels: Vec<Kernel>) -> Self {
        let kernels = kernels.into_iter().map(|kernel| (kernel, Vec::new())).collect();
        Self { kernels, turns: 0, time: Duration::ZERO }
    }

    fn next_turn(&mut self) -> (usize, Kernel) {
        let count = self.kernels.len();
        // Each round starts with the next kernel, so that no kernel always gets the same part of a
        // job.
        let turn = (self.turns + self.turns / count) % count;
        self.turns += 1;
        (turn, self.kernels[turn].0)
    }

    /// Returns the winner once the trial is over.
    fn record(&mut self, turn: usize, bytes: usize, time: Duration) -> Option<Kernel> {
        let (rates, rate) = (&mut self.kernels[turn].1, bytes as f64 / time.as_secs_f64());
        rates.insert(rates.partition_point(|&other| other < rate), rate);
        self.time += time;
        let all_ran = self.kernels.iter().all(|(_, rates)| rates.len() >= SAMPLES_MIN);
        (self.time >= TRIAL_TIME && all_ran).then(|| self.leader())
    }

    /// The kernel with the best median rate, which a page fault or a preemption does not move. The
    /// first wins a tie.
    fn leader(&self) -> Kernel {
        let score = |(kernel, rates): &(Kernel, Vec<f64>)| {
            let median = rates.get(rates.len() / 2).copied().unwrap_or_default();
            median * if *kernel == Kernel::PORTABLE { MEMCPY_HANDICAP } else { 1.0 }
        };
        let best = self.kernels.iter().rev().max_by(|a, b| score(a).total_cmp(&score(b)));
        best.map_or(Kernel::PORTABLE, |(kernel, _)| *kernel)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Memory;

    /// Runs a trial in which a copy takes `micros(kernel, turns so far)`. Returns the winner and
    /// the trial's length.
    fn winner(micros: impl Fn(Kernel, usize) -> u64) -> (Kernel, Duration) {
        let mut trial = Trial::new(Kernel::available());
        loop {
            let (turn, kernel) = trial.next_turn();
            let time = Duration::from_micros(micros(kernel, trial.turns));
            if let Some(winner) = trial.record(turn, 2 << 20, time) {
                return (winner, trial.time);
            }
        }
    }

    #[test]
    fn the_fastest_kernel_wins_within_100_ms_despite_stalls() {
        for fastest in Kernel::available() {
            let (found, time) = winner(|kernel, turns| match kernel == fastest {
                true if turns.is_multiple_of(7) => 5000,
                true => 150,
                false => 200,
            });
            assert_eq!(found, fastest);
            assert!(time < Duration::from_millis(100));
        }
    }

    #[test]
    fn memcpy_must_win_clearly() {
        let (found, _) = winner(|kernel, _| if kernel == Kernel::PORTABLE { 190 } else { 200 });
        assert_eq!(found, Kernel::available()[0]);
    }

    #[test]
    fn each_direction_and_run_length_has_its_own_tuner() {
        let memory = Arc::new(Memory::anonymous(16 << 20).unwrap());
        let tuner = |direction, run_bytes| {
            let layout = Layout::layered(&memory, 2, run_bytes).unwrap();
            std::ptr::from_ref(Tuner::of(direction, &layout))
        };
        assert_ne!(tuner(Direction::Load, 4096), tuner(Direction::Store, 4096));
        assert_ne!(tuner(Direction::Load, 4096), tuner(Direction::Load, 32_768));
        assert_eq!(tuner(Direction::Load, 1 << 20), tuner(Direction::Load, 4 << 20));
        assert_eq!(tuner(Direction::Load, 1), tuner(Direction::Load, 1024));
    }
}
