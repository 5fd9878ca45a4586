//! Reads a block from its slot, and decides what a failed read means.

use std::io;
use std::sync::Arc;

use kvcache_core::{Key, Namespace};
use tokio::sync::oneshot;

use super::catalog::Stored;
use super::io::{Queue, Transfer};
use super::shared::Shared;
use crate::support::checksum_seed;
use crate::tier::{Block, ReadResult};

pub async fn read(
    shared: &Arc<Shared>,
    queue: &Queue,
    namespace: &Namespace,
    Block { key, spans, .. }: Block,
) -> ReadResult {
    let (stored, (segment, offset)) = {
        let catalog = shared.catalog.lock();
        let Some(stored) = catalog.lookup(namespace, &key) else { return ReadResult::Absent };
        (stored, catalog.position(stored.slot))
    };
    let (reply, result) = oneshot::channel();
    let (shared, file) = (Arc::clone(shared), Arc::clone(&segment));
    let done = Box::new(move |checksum| {
        let _ = reply.send(verify(&shared, &file.header.namespace, &key, stored, checksum));
    });
    let seed = checksum_seed(&namespace.digest, &key);
    queue.submit(Transfer { segment, offset, spans, seed, done });
    result.await.unwrap_or(ReadResult::Failed)
}

/// Checks a finished read. An I/O error pauses the tier's reads, unless this slot alone keeps
/// failing. Such a slot, a truncated one, or one with a wrong checksum is emptied.
fn verify(
    shared: &Shared,
    namespace: &Namespace,
    key: &Key,
    stored: Stored,
    checksum: io::Result<u64>,
) -> ReadResult {
    match checksum {
        Ok(checksum) if checksum == stored.checksum => {
            shared.reads.note_success();
            shared.bad_slots.lock().note_success(stored.slot);
            ReadResult::Read
        }
        Err(error)
            if error.kind() != io::ErrorKind::UnexpectedEof
                && !shared.bad_slots.lock().note_failure(stored.slot) =>
        {
            shared.reads.trip(&error);
            ReadResult::Failed
        }
        _ => {
            let mut catalog = shared.catalog.lock();
            // If the entry has changed, the slot was reused during the read and nothing is damaged.
            if catalog.lookup(namespace, key) != Some(stored) {
                return ReadResult::Absent;
            }
            catalog.empty(stored.slot);
            ReadResult::Corrupt
        }
    }
}
