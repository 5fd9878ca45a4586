//! A circuit breaker: it pauses reads or writes after an error, for longer each time.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Fault {
    cause: String,
    since: Instant,
    pause: Duration,
}

impl Fault {
    fn is_paused(&self) -> bool {
        self.since.elapsed() < self.pause
    }
}

#[derive(Debug, Default)]
pub struct Breaker(Mutex<Option<Fault>>);

impl Breaker {
    /// The error that opened the breaker, for as long as the pause lasts.
    pub fn fault(&self) -> Option<String> {
        self.0.lock().as_ref().filter(|fault| fault.is_paused()).map(|fault| fault.cause.clone())
    }

    pub fn trip(&self, cause: &dyn Display) {
        let mut fault = self.0.lock();
        let pause = match &*fault {
            Some(last) if last.is_paused() => return,
            Some(last) => PAUSE_MAX.min(2 * last.pause),
            None => FIRST_PAUSE,
        };
        *fault = Some(Fault { cause: cause.to_string(), since: Instant::now(), pause });
    }

    pub fn note_success(&self) {
        self.0.lock().take_if(|fault| !fault.is_paused());
    }
}
