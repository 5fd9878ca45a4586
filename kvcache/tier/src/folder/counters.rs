//! Tells the daemons that share a folder how much each has added and deleted, without a lock.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use twox_hash::XxHash3_64;

use super::files::{Files, at, found, options, own_entries, random_name};

/// A counter or an unfinished pack that has not changed for this long is deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// Both numbers only grow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub added: u64,
    pub deleted: u64,
}

#[derive(Debug, Default)]
pub struct Counters {
    /// The sum over all daemons. Only its changes mean anything.
    pub total: Counts,
    /// How much this daemon has added since it last read the others' counters.
    pub added_since_reading: u64,
    own: Option<(PathBuf, Instant)>,
    last_seen: HashMap<PathBuf, Counts>,
}

impl Counters {
    pub fn daemons(&self) -> u64 {
        self.last_seen.len() as u64
    }

    pub fn publish(&mut self, files: &Files, change: Counts) -> io::Result<()> {
        // A counter that another daemon may soon delete is never used again.
        let own = self.own.take().filter(|(_, written)| written.elapsed() < ABANDONED_AFTER / 2);
        let path = own.map_or_else(|| files.counters().join(random_name()), |(path, _)| path);
        self.own = Some((path.clone(), Instant::now()));
        let last = self.last_seen.get(&path).copied().unwrap_or_default();
        let (added, deleted) = (last.added + change.added, last.deleted + change.deleted);
        self.note(path.clone(), Counts { added, deleted });
        self.added_since_reading += change.added;
        let bytes = [added, deleted, checksum(added, deleted)].map(u64::to_le_bytes);
        files.create(&path)?.write_all(bytes.as_flattened()).map_err(at(&path))
    }

    pub fn read_others(&mut self, files: &Files) -> io::Result<()> {
        let mut present = HashMap::new();
        for entry in own_entries(&files.counters(), Metadata::is_file)? {
            let ((path, metadata), mut bytes) = (entry?, [[0; 8]; 3]);
            if is_abandoned(&metadata) {
                let _ = fs::remove_file(&path);
                continue;
            }
            let Some(mut file) = found(options().read(true).open(&path)).map_err(at(&path))? else {
                continue;
            };
            // A counter that was only just made is still empty, and a read may meet a write.
            if !self.is_own(&path)
                && file.read_exact(bytes.as_flattened_mut()).is_ok()
                && let [added, deleted, check] = bytes.map(u64::from_le_bytes)
                && check == checksum(added, deleted)
            {
                self.note(path.clone(), Counts { added, deleted });
            }
            present.extend(self.last_seen.remove_entry(&path));
        }
        present.extend(self.own.as_ref().and_then(|(path, _)| self.last_seen.remove_entry(path)));
        (self.last_seen, self.added_since_reading) = (present, 0);
        Ok(())
    }

    fn is_own(&self, path: &PathBuf) -> bool {
        self.own.as_ref().is_some_and(|(own, _)| own == path)
    }

    fn note(&mut self, path: PathBuf, now: Counts) {
        let last = self.last_seen.insert(path, now).unwrap_or_default();
        self.total.added = self.total.added.wrapping_add(now.added.wrapping_sub(last.added));
        self.total.deleted =
            self.total.deleted.wrapping_add(now.deleted.wrapping_sub(last.deleted));
    }
}

fn checksum(added: u64, deleted: u64) -> u64 {
    XxHash3_64::oneshot([added, deleted].map(u64::to_le_bytes).as_flattened())
}

pub fn is_abandoned(metadata: &Metadata) -> bool {
    let age = metadata.modified().ok().and_then(|modified| modified.elapsed().ok());
    age.is_some_and(|age| age > ABANDONED_AFTER)
}
