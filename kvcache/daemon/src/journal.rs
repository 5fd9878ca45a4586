//! A record of the blocks that each tier gains and loses, from which connectors tell routers.
//! It is kept only once someone has asked for it.

use std::collections::VecDeque;
use std::time::Duration;

use kvcache_core::{Key, Namespace};
use kvcache_proto::v1;

use crate::state::State;

const CHANGES_MAX: usize = 1 << 18;
const REMOTE_PATIENCE: Duration = Duration::from_secs(1);
const KEYS_IN_A_STEP: usize = 256;

const DRAM: u8 = 0;
const DISK: u8 = 1;
const REMOTE: u8 = 2;

type Change = (Key, u8);

fn change(tier: u8) -> impl Fn((Key, bool)) -> Change {
    move |(key, is_there)| (key, 2 * tier + u8::from(is_there))
}

#[derive(Debug)]
pub(crate) struct Journal {
    /// The cursor before the first change. It starts anywhere, so another journal's is out of range.
    start: u64,
    changes: VecDeque<Change>,
}

impl Journal {
    fn new() -> Self {
        Self { start: rand::random::<u64>() / 2, changes: VecDeque::new() }
    }

    fn extend(&mut self, changes: impl Iterator<Item = Change>) {
        for change in changes {
            if self.changes.len() == CHANGES_MAX {
                self.changes.pop_front();
                self.start += 1;
            }
            self.changes.push_back(change);
        }
    }
}

/// Takes in what DRAM and the disk have noted.
pub(crate) fn gather(state: &State) {
    if let Some(journal) = state.journal.lock().as_mut() {
        let in_dram = state.cache.lock().take_changes();
        let on_disk = state.tiers.open_disk().map(|disk| disk.take_changes()).unwrap_or_default();
        journal.extend(in_dram.into_iter().map(change(DRAM)));
        journal.extend(on_disk.into_iter().map(change(DISK)));
    }
}

pub(crate) fn note_remote(state: &State, changes: impl IntoIterator<Item = (Key, bool)>) {
    if let Some(journal) = state.journal.lock().as_mut() {
        journal.extend(changes.into_iter().map(change(REMOTE)));
    }
}

/// After changes that it has no list of.
pub(crate) fn forget(state: &State) {
    state.journal.lock().iter_mut().for_each(|journal| *journal = Journal::new());
}

pub(crate) async fn read(
    state: &State,
    cursor: Option<u64>,
    locate: Option<(&Namespace, &[Key])>,
) -> v1::ChangesResponse {
    let (mut changes, mut lost) = (Vec::new(), false);
    let end = |journal: &Journal| journal.start + journal.changes.len() as u64;
    let now = end(state.journal.lock().get_or_insert_with(Journal::new));
    // First, since the record may have later news of these.
    if let Some((namespace, keys)) = locate {
        let _ =
            tokio::time::timeout(REMOTE_PATIENCE, ask_remote(state, namespace, keys, &mut changes))
                .await;
    }
    let is_writing = state.tiers.each().any(|tier| tier.is_writing());
    gather(state);
    let mut journal = state.journal.lock();
    let journal = journal.get_or_insert_with(Journal::new);
    match cursor.unwrap_or(now) {
        from if (journal.start..=end(journal)).contains(&from) => {
            changes.extend(journal.changes.range((from - journal.start) as usize..));
        }
        _ => lost = true,
    }
    if let Some((namespace, keys)) = locate {
        let cache = state.cache.lock();
        changes.extend(keys.iter().map(|key| (*key, cache.has(key))).map(change(DRAM)));
        state.tiers.with_disk(&[namespace], |has| {
            changes.extend(keys.iter().map(|key| (*key, has(0, key))).map(change(DISK)));
        });
    }
    let (keys, states): (Vec<Key>, Vec<u8>) = changes.into_iter().unzip();
    let (keys, states) = (keys.into_flattened().into(), states.into());
    v1::ChangesResponse { cursor: end(journal), lost, keys, states, is_writing }
}

async fn ask_remote(state: &State, namespace: &Namespace, keys: &[Key], changes: &mut Vec<Change>) {
    match state.tiers.remote.as_ref().and_then(|tier| tier.remote()) {
        None => changes.extend(keys.iter().map(|key| (*key, false)).map(change(REMOTE))),
        Some(remote) => {
            for keys in keys.chunks(KEYS_IN_A_STEP) {
                let present = remote.has_each(&namespace.digest, keys).await;
                changes.extend(keys.iter().copied().zip(present).map(change(REMOTE)));
            }
        }
    }
}
