//! Measures how fast a disk or a store moves bytes, over all the transfers that run at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// One measurement covers at least this many bytes and transfers.
const WINDOW_BYTES: u64 = 4 << 20;
const WINDOW_TRANSFERS: usize = 16;
/// A transfer's bytes all count at its end. So while others are running, a measurement must cover
/// this many times as many transfers, or it would be far off.
const ROUNDS_MIN: usize = 8;
const WINDOWS_KEPT: usize = 256;

#[derive(Debug, Default)]
pub struct Meter(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    running: usize,
    /// When the busy time was last brought up to date, if any transfer is running.
    counted_until: Option<Instant>,
    window: Window,
    speeds: VecDeque<f64>,
    best: Option<f64>,
}

#[derive(Debug, Default)]
struct Window {
    busy: Duration,
    bytes: u64,
    transfers: usize,
    running_max: usize,
    /// The speed of the fastest transfer by itself. On a busy host most transfers wait for a core,
    /// and only the few that do not show what the medium can do.
    fastest: f64,
}

/// A transfer in progress. If it is dropped without [`Self::end`], it counts as failed.
#[derive(Debug)]
pub struct Timing {
    meter: Arc<Mutex<State>>,
    started: Instant,
    bytes: Option<u64>,
}

impl Meter {
    pub fn begin(&self) -> Timing {
        let started = Instant::now();
        self.0.lock().begin(started);
        Timing { meter: Arc::clone(&self.0), started, bytes: None }
    }

    /// The best recent speed in bytes per second. A lower one may only mean that little was asked.
    pub fn speed(&self) -> Option<f64> {
        self.0.lock().best
    }

    pub fn measurements(&self) -> usize {
        self.0.lock().speeds.len()
    }
}

impl Timing {
    pub fn end(mut self, stored_bytes: usize) {
        self.bytes = Some(stored_bytes as u64);
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        self.meter.lock().end(self.started, Instant::now(), self.bytes);
    }
}

impl State {
    fn begin(&mut self, now: Instant) {
        self.running += 1;
        self.counted_until.get_or_insert(now);
        self.window.running_max = self.window.running_max.max(self.running);
    }

    fn end(&mut self, started: Instant, now: Instant, bytes: Option<u64>) {
        self.running -= 1;
        let since = std::mem::replace(&mut self.counted_until, (self.running > 0).then_some(now));
        let window = &mut self.window;
        if let Some(bytes) = bytes {
            window.busy += now.saturating_duration_since(since.unwrap_or(now));
            window.bytes += bytes;
            window.transfers += 1;
            window.fastest = window.fastest.max(bytes as f64 / (now - started).as_secs_f64());
            let is_exact = self.running == 0 || window.transfers >= ROUNDS_MIN * window.running_max;
            if window.bytes < WINDOW_BYTES || window.transfers < WINDOW_TRANSFERS || !is_exact {
                return;
            }
            self.speeds.truncate(WINDOWS_KEPT - 1);
            let together = window.bytes as f64 / window.busy.as_secs_f64();
            self.speeds.push_front(together.max(window.fastest));
            self.best = self.speeds.iter().copied().reduce(f64::max);
        }
        *window = Window { running_max: self.running, ..Window::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const SECOND: Duration = Duration::from_secs(1);

    impl Meter {
        /// Counts one window of transfers, of this size and time each.
        pub fn record(&self, bytes: u64, time: Duration) {
            let (mut state, now) = (self.0.lock(), Instant::now());
            (0..WINDOW_TRANSFERS).for_each(|_| state.transfer(now, time, Some(bytes)));
        }
    }

    impl State {
        fn transfer(&mut self, started: Instant, time: Duration, bytes: Option<u64>) {
            self.begin(started);
            self.end(started, started + time, bytes);
        }
    }

    #[test]
    fn transfers_that_end_together_count_at_their_joint_speed() {
        let (mut state, start) = (State::default(), Instant::now());
        (0..32).for_each(|_| state.begin(start));
        for now in (1..=40).map(|second| start + second * SECOND) {
            for _ in 0..32 {
                state.end(now - SECOND, now, Some(8 * MIB));
                state.begin(now);
            }
        }
        assert_eq!(state.best, Some((32 * 8 * MIB) as f64));
    }

    #[test]
    fn neither_a_failure_nor_transfers_that_were_held_up_make_a_medium_slow() {
        let (mut state, start) = (State::default(), Instant::now());
        state.transfer(start, 50 * SECOND, None);
        for turn in 1..=WINDOW_TRANSFERS as u32 {
            assert_eq!(state.best, None);
            let time = if turn == 5 { SECOND } else { 40 * SECOND };
            state.transfer(start + turn * 60 * SECOND, time, Some(MIB));
        }
        assert_eq!(state.best, Some(MIB as f64));
    }

    #[test]
    fn a_medium_that_has_become_slow_is_seen_as_slow_in_the_end() {
        let meter = Meter::default();
        meter.record(400 * MIB, SECOND);
        for _ in 0..WINDOWS_KEPT {
            assert_eq!(meter.speed(), Some((400 * MIB) as f64));
            meter.record(4 * MIB, SECOND);
        }
        assert_eq!(meter.speed(), Some((4 * MIB) as f64));
    }
}
