//! Keeps a shared folder within its size, by deleting the packs that were used least recently.
//!
//! A listing gives the folder's size and its oldest packs. Listing a large folder is slow, so
//! between listings the size follows from the daemons' counters.

use std::collections::BinaryHeap;
use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use kvcache_core::ByteSize;
use parking_lot::Mutex;

use super::counters::{Counters, Counts, is_abandoned};
use super::files::{Files, at, found, own_entries};

/// A file is taken to occupy a multiple of this size.
const ALLOCATION_BYTES: u64 = 4096;
const CANDIDATES_MAX: usize = 1 << 15;
/// Listings correct the counters this often, or less often if they take over a 20th of the time.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);
const LISTING_TIME_RATIO: u32 = 20;
const LISTING_WAIT: Duration = Duration::from_secs(1);
/// A daemon adds at most this fraction of the size between two readings of the others' counters.
const UNSEEN_FRACTION: u64 = 4096;

#[derive(Debug)]
pub struct Space {
    pub files: Files,
    pub size: u64,
    /// The latest estimate, which status can read without waiting for the folder.
    pub used: AtomicU64,
    state: Mutex<State>,
    /// Only one thread lists the folder at a time, and only one makes room.
    listing: Mutex<()>,
    admitting: Mutex<()>,
}

#[derive(Debug, Default)]
struct State {
    counters: Counters,
    listing: Option<Listing>,
}

#[derive(Debug)]
struct Listing {
    bytes: u64,
    /// The counters' totals that `bytes` already includes.
    counted: Counts,
    /// The oldest files, with the very oldest last.
    candidates: Vec<(SystemTime, PathBuf)>,
    expires: Instant,
}

impl Space {
    pub fn new(root: PathBuf, size: u64) -> Self {
        let (used, state, listing, admitting) = Default::default();
        Self { files: Files { root }, size, used, state, listing, admitting }
    }

    /// Makes room, and then creates a file of this length, which every daemon counts from then on.
    pub fn admit(self: &Arc<Self>, path: &Path, len: u64) -> io::Result<File> {
        let bytes = len.next_multiple_of(ALLOCATION_BYTES);
        if bytes > self.size / 2 {
            let cause = format!("a block of {} needs a larger --remote-size", ByteSize(len));
            return Err(io::Error::other(cause));
        }
        self.list_if_due()?;
        let _admitting = self.admitting.lock();
        self.make_room(bytes)?;
        let file = self.files.create(path)?;
        file.set_len(len).map_err(at(path))?;
        self.publish(Counts { added: bytes, deleted: 0 })?;
        // Another daemon may have taken the same room meanwhile.
        self.make_room(0)?;
        Ok(file)
    }

    /// Frees about this much, for a file system that has filled up before the folder has.
    pub fn shrink_by(&self, bytes: u64) -> io::Result<()> {
        let _admitting = self.admitting.lock();
        self.list()?;
        self.make_room(self.size.saturating_sub(self.estimate()) + bytes)
    }

    /// Returns whether the file was still there.
    pub fn delete(&self, path: &Path) -> io::Result<bool> {
        let Some(metadata) = found(fs::symlink_metadata(path)).map_err(at(path))? else {
            return Ok(false);
        };
        let is_deleted = found(fs::remove_file(path)).map_err(at(path))?.is_some();
        if is_deleted {
            // A full file system may refuse this, which the next listing makes up for.
            let _ = self.publish(Counts { added: 0, deleted: occupied(&metadata) });
        }
        Ok(is_deleted)
    }

    /// Only the first listing is waited for. Later ones are made in the background.
    fn list_if_due(self: &Arc<Self>) -> io::Result<()> {
        let expires = || self.state.lock().listing.as_ref().map(|listing| listing.expires);
        if expires().is_none() {
            let still_listing = || io::Error::other("its files are still being counted");
            let _listing = self.listing.try_lock_for(LISTING_WAIT).ok_or_else(still_listing)?;
            return expires().map_or_else(|| self.list(), |_| Ok(()));
        }
        if expires() < Some(Instant::now()) && !self.listing.is_locked() {
            let space = Arc::clone(self);
            // If this fails, the next write tries again.
            tokio::task::spawn_blocking(move || space.listing.try_lock().map(|_own| space.list()));
        }
        Ok(())
    }

    fn publish(&self, change: Counts) -> io::Result<()> {
        let result = self.state.lock().counters.publish(&self.files, change);
        self.estimate();
        result
    }

    fn make_room(&self, bytes: u64) -> io::Result<()> {
        let (unseen_max, mut state) = (self.size / UNSEEN_FRACTION, self.state.lock());
        if state.counters.added_since_reading + bytes > unseen_max {
            state.counters.read_others(&self.files)?;
        }
        let limit = self.size.saturating_sub(state.counters.daemons().max(1) * unseen_max + bytes);
        drop(state);
        // The counters alone are not trusted with the deletion of much of the folder.
        let mut has_listed = self.estimate() > limit + self.size / 4;
        if has_listed {
            self.list()?;
        }
        while self.estimate() > limit {
            let (oldest, has_skipped) = self.next_candidate()?;
            if has_skipped {
                // Other daemons have deleted the packs that were gone, and have counted that.
                self.state.lock().counters.read_others(&self.files)?;
            }
            match oldest {
                _ if self.estimate() <= limit => {}
                Some(path) => {
                    has_listed &= !self.delete(&path)?;
                    self.drop_candidate(&path);
                }
                None if std::mem::replace(&mut has_listed, true) => {
                    return Err(io::Error::other("no file of kvcache's is left to delete"));
                }
                None => self.list()?,
            }
        }
        Ok(())
    }

    /// The oldest listed file that is still there and has not been used since. Also returns whether
    /// any before it was gone.
    fn next_candidate(&self) -> io::Result<(Option<PathBuf>, bool)> {
        let mut has_skipped = false;
        let oldest = || self.state.lock().listing.as_ref()?.candidates.last().cloned();
        while let Some((listed_time, path)) = oldest() {
            match found(fs::symlink_metadata(&path)).map_err(at(&path))? {
                Some(metadata) if metadata.modified()? > listed_time => {}
                Some(_) => return Ok((Some(path), has_skipped)),
                None => has_skipped = true,
            }
            self.drop_candidate(&path);
        }
        Ok((None, has_skipped))
    }

    fn drop_candidate(&self, path: &Path) {
        if let Some(listing) = &mut self.state.lock().listing {
            listing.candidates.pop_if(|(_, oldest)| oldest == path);
        }
    }

    fn estimate(&self) -> u64 {
        let State { counters: Counters { total, .. }, listing } = &*self.state.lock();
        let used = listing.as_ref().map_or(0, |Listing { bytes, counted, .. }| {
            let with_added = bytes.saturating_add(total.added.wrapping_sub(counted.added));
            with_added.saturating_sub(total.deleted.wrapping_sub(counted.deleted))
        });
        self.used.store(used, Ordering::Relaxed);
        used
    }

    /// What changes during a listing is counted twice or as still there, which is the safe side.
    fn list(&self) -> io::Result<()> {
        let totals = || {
            let counters = &mut self.state.lock().counters;
            counters.read_others(&self.files).map(|()| counters.total)
        };
        let (started, added) = (Instant::now(), totals()?.added);
        let (mut bytes, mut oldest) = (0, BinaryHeap::new());
        let unfinished = self.files.unfinished();
        // The unfinished packs come first, so that one which is finished meanwhile is not missed.
        for folder in std::iter::once(unfinished.clone()).chain(self.files.namespaces()?) {
            for entry in own_entries(&folder, Metadata::is_file)? {
                let (path, metadata) = entry?;
                if folder == unfinished && is_abandoned(&metadata) && self.delete(&path)? {
                    continue;
                }
                bytes += occupied(&metadata);
                oldest.push((metadata.modified()?, path));
                if oldest.len() > CANDIDATES_MAX {
                    oldest.pop();
                }
            }
            if fs::metadata(&folder).is_ok_and(|metadata| is_abandoned(&metadata)) {
                // This removes a folder only if it is empty.
                let _ = fs::remove_dir(&folder);
            }
        }
        let mut candidates = oldest.into_sorted_vec();
        candidates.reverse();
        let counted = Counts { added, deleted: totals()?.deleted };
        let expires = Instant::now() + LISTING_INTERVAL.max(started.elapsed() * LISTING_TIME_RATIO);
        self.state.lock().listing = Some(Listing { bytes, counted, candidates, expires });
        self.estimate();
        Ok(())
    }
}

fn occupied(metadata: &Metadata) -> u64 {
    metadata.len().next_multiple_of(ALLOCATION_BYTES)
}
