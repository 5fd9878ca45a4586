//! Measures how fast a tier reads, over the time in which any read was running.

use std::time::{Duration, Instant};

/// A rate from less reading than this says more of latency than of bandwidth.
const SECONDS_MIN: f64 = 0.25;
const SECONDS_MAX: f64 = 4.0;
/// A tier that is left out for being slow is not measured, so it gets another chance.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Meter {
    running: usize,
    bytes: f64,
    /// Up to `clocked`.
    seconds: f64,
    clocked: Option<Instant>,
}

impl Meter {
    pub fn begin(&mut self) {
        self.clock();
        self.running += 1;
    }

    pub fn end(&mut self, bytes: u64) {
        self.clock();
        (self.running, self.bytes) = (self.running - 1, self.bytes + bytes as f64);
    }

    pub fn is_running(&self) -> bool {
        self.running > 0
    }

    /// In bytes a second, if it has been measured lately.
    pub fn rate(&self) -> Option<f64> {
        let is_known = self.seconds >= SECONDS_MIN && self.bytes > 0.0;
        (is_known && self.clocked?.elapsed() < LIFETIME).then(|| self.bytes / self.seconds)
    }

    fn clock(&mut self) {
        let now = Instant::now();
        match self.clocked.replace(now).map(|last| now - last) {
            Some(passed) if self.is_running() => self.seconds += passed.as_secs_f64(),
            Some(passed) if passed < LIFETIME => {}
            _ => (self.bytes, self.seconds) = (0.0, 0.0),
        }
        if self.seconds > SECONDS_MAX {
            (self.bytes, self.seconds) = (self.bytes / 2.0, self.seconds / 2.0);
        }
    }
}
