//! A lookup in progress.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Error;

/// By default its answer is the number of leading keys that are hits.
#[derive(Clone, Debug, Default)]
pub struct Lookup<T = usize>(Arc<Answer<T>>);

#[derive(Debug, Default)]
struct Answer<T> {
    value: Mutex<Option<Result<T, Error>>>,
    so_far: Mutex<Option<T>>,
    arrived: Condvar,
}

impl<T: Clone> Lookup<T> {
    /// The answer, or `None` if that is still unknown.
    pub fn wait(&self, patience: Duration) -> Option<Result<T, Error>> {
        let mut value = self.0.value.lock();
        self.0.arrived.wait_while_for(&mut value, |value| value.is_none(), patience);
        value.clone()
    }

    /// What the daemon has itself, once it has gone on to ask the remote tier.
    pub fn so_far(&self) -> Option<T> {
        self.0.so_far.lock().clone()
    }

    pub(crate) fn note(&self, value: T) {
        *self.0.so_far.lock() = Some(value);
    }

    pub(crate) fn answer(&self, value: Result<T, Error>) {
        *self.0.value.lock() = Some(value);
        self.0.arrived.notify_all();
    }
}
