//! What the daemon knows of pins beside those that its cache holds.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use kvcache_core::Key;
use parking_lot::Mutex;

pub(crate) const PIN_TIME_MAX: Duration = Duration::from_secs(366 * 24 * 3600);

/// A pin in the form that outlasts the process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SavedPin {
    pub name: Key,
    pub expires: SystemTime,
    /// The digest of each namespace, and the keys that are pinned in it.
    pub parts: Vec<(Key, Vec<Key>)>,
}

impl SavedPin {
    /// A clock that was set back must not make a pin last for ever.
    pub fn time_left(&self) -> Duration {
        self.expires.duration_since(SystemTime::now()).unwrap_or_default().min(PIN_TIME_MAX)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pins {
    /// Pins from the file, whose blocks have yet to be read back into the pool.
    pub waiting: Mutex<BTreeMap<Key, SavedPin>>,
    /// The names of the pins that calls have changed. This is `None` once the file has been read.
    pub changed_before_read: Mutex<Option<HashSet<Key>>>,
    /// Why the file is out of date, if it is.
    pub fault: Mutex<Option<String>>,
    /// This lock is held while the file is read or written.
    pub file: Arc<tokio::sync::Mutex<()>>,
}

impl Pins {
    pub fn new() -> Self {
        Self { changed_before_read: Some(HashSet::new()).into(), ..Self::default() }
    }

    pub fn has_read_file(&self) -> bool {
        self.changed_before_read.lock().is_none()
    }

    /// Notes that a call has set or ended this pin, so that what the file says of it is obsolete.
    pub fn supersede(&self, name: Key) {
        self.waiting.lock().remove(&name);
        if let Some(changed) = self.changed_before_read.lock().as_mut() {
            changed.insert(name);
        }
    }
}
