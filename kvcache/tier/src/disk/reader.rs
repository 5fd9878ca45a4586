//! Reads a block from the disk, and decides what a failed read means.

use std::io;
use std::sync::Arc;

use crossbeam_channel::Sender;
use kvcache_core::{Key, Namespace};
use kvcache_transfer::{Span, spans};
use tokio::sync::{Semaphore, oneshot};

use super::buffers::{BUFFERED_BYTES_MAX, Buffer, Buffers};
use super::catalog::Stored;
use super::io::{Queue, Transfer, is_aligned};
use super::shared::Shared;
use crate::compression;
use crate::support::checksum_seed;
use crate::tier::{Block, ReadResult};

type Work = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub struct DiskReader {
    shared: Arc<Shared>,
    pub queue: Queue,
    buffers: Buffers,
    /// A read that needs a buffer first takes a permit for each byte of it.
    buffer_room: Arc<Semaphore>,
    /// Decompression has its own threads, so that the I/O thread keeps the disk busy.
    decoders: Sender<Work>,
}

impl DiskReader {
    pub fn start(shared: Arc<Shared>, queue: Queue) -> io::Result<Self> {
        let (decoders, queued) = crossbeam_channel::unbounded::<Work>();
        for queued in vec![queued; compression::decoding_threads()] {
            (std::thread::Builder::new().name("kvcache-decode".into()))
                .spawn(move || queued.iter().for_each(|work| work()))?;
        }
        let buffer_room = Arc::new(Semaphore::new(BUFFERED_BYTES_MAX));
        Ok(Self { shared, queue, buffers: Buffers::new()?, buffer_room, decoders })
    }

    pub async fn read(&self, namespace: &Namespace, Block { key, spans, .. }: Block) -> ReadResult {
        let (stored, (segment, offset)) = {
            let catalog = self.shared.catalog.lock();
            let Some(stored) = catalog.lookup(namespace, &key) else { return ReadResult::Absent };
            (stored, catalog.position(stored.slot))
        };
        let len = stored.stored_bytes as usize;
        let is_compressed = len < spans::len(&spans);
        let (mut buffer, mut permits) = (None, None);
        if is_compressed || (segment.is_direct && !is_aligned(&spans)) {
            let count = Buffers::room_for(len).min(BUFFERED_BYTES_MAX) as u32;
            permits = Arc::clone(&self.buffer_room).acquire_many_owned(count).await.ok();
            let Ok(taken) = self.buffers.take(len) else { return ReadResult::Failed };
            buffer = Some(taken);
        }
        let targets = buffer.as_ref().map_or_else(|| spans.clone(), |own| vec![own.pages()]);
        let (reply, result) = oneshot::channel();
        let (shared, file) = (Arc::clone(&self.shared), Arc::clone(&segment));
        let finish = move |moved: io::Result<()>| {
            let namespace = &file.header.namespace;
            let checksum = moved.map(|()| {
                let is_whole = buffer.as_ref().is_none_or(|own| unpack(&shared, own, &spans));
                is_whole.then(|| spans::checksum(&spans, checksum_seed(&namespace.digest, &key)))
            });
            drop((spans, buffer, permits));
            let _ = reply.send(verify(&shared, namespace, &key, stored, checksum));
        };
        let decoders = is_compressed.then(|| self.decoders.clone());
        let timing = self.shared.compressor.begin_read();
        let done = Box::new(move |moved: io::Result<()>| {
            if moved.is_ok() {
                timing.end(len);
            }
            match decoders {
                Some(decoders) => drop(decoders.send(Box::new(|| finish(moved)))),
                None => finish(moved),
            }
        });
        self.queue.submit(Transfer { segment, offset, spans: targets, done });
        result.await.unwrap_or(ReadResult::Failed)
    }
}

/// Fills the block from the buffer. Returns false if its compressed bytes are malformed.
fn unpack(shared: &Shared, buffer: &Buffer, block: &[Span]) -> bool {
    if buffer.contents.len < spans::len(block) {
        return shared.compressor.decompress(buffer.bytes(), block);
    }
    spans::copy(std::slice::from_ref(&buffer.contents), block);
    true
}

/// Checks a finished read. An I/O error pauses the tier's reads, unless this slot alone keeps
/// failing. Such a slot, a truncated one, or one with a wrong checksum is emptied.
fn verify(
    shared: &Shared,
    namespace: &Namespace,
    key: &Key,
    stored: Stored,
    checksum: io::Result<Option<u64>>,
) -> ReadResult {
    match checksum {
        Ok(checksum) if checksum == Some(stored.checksum) => {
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
