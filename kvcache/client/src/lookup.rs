//! A lookup in progress.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Error;

#[derive(Clone, Debug, Default)]
pub struct Lookup(Arc<Answer>);

#[derive(Debug, Default)]
struct Answer {
    value: Mutex<Option<Result<usize, Error>>>,
    arrived: Condvar,
}

impl Lookup {
    /// The number of leading keys that are hits, or `None` if that is still unknown.
    pub fn wait(&self, patience: Duration) -> Option<Result<usize, Error>> {
        let mut value = self.0.value.lock();
        self.0.arrived.wait_while_for(&mut value, |value| value.is_none(), patience);
        value.clone()
    }

    pub(crate) fn answer(&self, value: Result<usize, Error>) {
        *self.0.value.lock() = Some(value);
        self.0.arrived.notify_all();
    }
}
