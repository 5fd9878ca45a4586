//! Rests one way of the disk after an error, for longer each time, until a transfer succeeds.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FIRST_REST: Duration = Duration::from_millis(500);
const REST_MAX: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Fault {
    cause: String,
    since: Instant,
    rest: Duration,
}

impl Fault {
    fn is_resting(&self) -> bool {
        self.since.elapsed() < self.rest
    }
}

#[derive(Debug, Default)]
pub struct Breaker(Mutex<Option<Fault>>);

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.0.lock().as_ref().is_some_and(Fault::is_resting)
    }

    /// Why it is open.
    pub fn fault(&self) -> Option<String> {
        self.0.lock().as_ref().filter(|fault| fault.is_resting()).map(|fault| fault.cause.clone())
    }

    pub fn open(&self, cause: &dyn Display) {
        let mut fault = self.0.lock();
        let rest = match &*fault {
            Some(last) if last.is_resting() => return,
            Some(last) => REST_MAX.min(2 * last.rest),
            None => FIRST_REST,
        };
        *fault = Some(Fault { cause: cause.to_string(), since: Instant::now(), rest });
    }

    pub fn note_success(&self) {
        self.0.lock().take_if(|fault| !fault.is_resting());
    }
}
