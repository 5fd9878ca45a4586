//! The answer to a call that is still in progress.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::Error;

#[derive(Clone, Debug, Default)]
pub struct Pending<T>(Arc<Answer<T>>);

#[derive(Debug, Default)]
struct Answer<T> {
    value: Mutex<Option<Result<T, Error>>>,
    so_far: Mutex<Option<T>>,
    arrived: Condvar,
}

impl<T: Clone> Pending<T> {
    /// Returns `None` if the answer has not come within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<T, Error>> {
        let mut value = self.0.value.lock();
        self.0.arrived.wait_while_for(&mut value, |value| value.is_none(), timeout);
        value.clone()
    }

    /// For a search that is waiting for the remote tier, the hit that the other tiers gave.
    pub fn so_far(&self) -> Option<T> {
        self.0.so_far.lock().clone()
    }

    pub(crate) fn set_so_far(&self, value: T) {
        *self.0.so_far.lock() = Some(value);
    }

    pub(crate) fn resolve(&self, value: Result<T, Error>) {
        *self.0.value.lock() = Some(value);
        self.0.arrived.notify_all();
    }
}
