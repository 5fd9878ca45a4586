//! A log of the blocks that each tier gains and loses. It is kept only once someone asks for it.

use std::collections::VecDeque;

use kvcache_core::{Change, Key};
use parking_lot::Mutex;

const ENTRIES_MAX: usize = 1 << 18;

/// The protocol's numbers for the pool, the disk and the remote tier.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Medium {
    Dram = 0,
    Local = 1,
    Shared = 2,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub key: Key,
    /// This is encoded as in `ChangesResponse.states`.
    pub state: u8,
}

impl Entry {
    pub fn new(medium: Medium, Change { key, is_present }: Change) -> Self {
        Self { key, state: 2 * medium as u8 + u8::from(is_present) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Journal(Mutex<Option<Log>>);

#[derive(Debug)]
struct Log {
    /// The cursor of the first entry. It starts at random, so another log's cursor is out of range.
    first: u64,
    entries: VecDeque<Entry>,
}

impl Log {
    fn new() -> Self {
        Self { first: rand::random::<u64>() / 2, entries: VecDeque::new() }
    }
}

impl Journal {
    /// Starts the log if it is not kept yet, and returns the cursor at its end.
    pub fn start(&self) -> u64 {
        let mut log = self.0.lock();
        let log = log.get_or_insert_with(Log::new);
        log.first + log.entries.len() as u64
    }

    pub fn is_kept(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn record(&self, medium: Medium, changes: impl IntoIterator<Item = Change>) {
        let Some(log) = &mut *self.0.lock() else { return };
        for change in changes {
            if log.entries.len() == ENTRIES_MAX {
                log.entries.pop_front();
                log.first += 1;
            }
            log.entries.push_back(Entry::new(medium, change));
        }
    }

    /// Invalidates every cursor. Call it after changes that cannot be listed.
    pub fn reset(&self) {
        self.0.lock().iter_mut().for_each(|log| *log = Log::new());
    }

    /// Returns `None` if the log no longer reaches back to `cursor`.
    pub fn since(&self, cursor: u64) -> Option<Vec<Entry>> {
        let log = self.0.lock();
        let log = log.as_ref()?;
        let skipped = usize::try_from(cursor.checked_sub(log.first)?).ok()?;
        (skipped <= log.entries.len()).then(|| log.entries.range(skipped..).copied().collect())
    }
}
