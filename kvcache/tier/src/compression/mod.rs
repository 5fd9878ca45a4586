//! Lossless compression of blocks, for the tiers below DRAM.
//!
//! A tier has one [`Compressor`]. It offers each block that it writes to [`Compressor::compress`],
//! and stores the block raw if that declines. It must note which of the two it stored, and keep a
//! checksum of the raw bytes. `remote::value` does all this for a store.
//!
//! In [`Mode::Auto`] the choice depends on the speed of the disk or store. So the tier calls
//! [`Compressor::begin_read`] before each read and [`Compressor::begin_write`] before each write,
//! and [`Timing::end`] once the bytes have moved. Any number may run at once. A tier that times
//! nothing never compresses in that mode.

mod codec;
mod estimate;
mod meter;
mod mode;
mod policy;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

use crossbeam_channel::{Receiver, Sender};
use kvcache_transfer::{Span, spans};
use parking_lot::Mutex;

use self::codec::{Decoder, Encoder, PIECE_BYTES};
use self::estimate::estimate;
pub(crate) use self::meter::Timing;
pub use self::mode::Mode;
use self::policy::Policy;

const THREADS_MAX: usize = 8;

/// The size of some blocks before and after compression. Those that stayed raw count in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub raw_bytes: u64,
    pub stored_bytes: u64,
}

impl Totals {
    /// How many times as much space the blocks would take raw, if there are any.
    pub fn ratio(self) -> Option<f64> {
        (self.stored_bytes > 0).then(|| self.raw_bytes as f64 / self.stored_bytes as f64)
    }
}

/// Its methods run on the caller's thread, and wait while too many others use the codec.
pub(crate) struct Compressor {
    policy: Policy,
    encoders: Coders<Encoder>,
    decoders: Coders<Decoder>,
    written: Mutex<Totals>,
}

/// How many threads of a tier may decompress at once.
pub(crate) fn decoding_threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    (*CORES / 4).clamp(1, THREADS_MAX)
}

pub(crate) fn encoding_threads() -> usize {
    decoding_threads().div_ceil(2)
}

impl std::fmt::Debug for Compressor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.policy.fmt(f)
    }
}

impl Compressor {
    pub fn new(mode: Mode) -> Self {
        Self {
            policy: Policy::new(mode, decoding_threads()),
            encoders: Coders::new(encoding_threads()),
            decoders: Coders::new(decoding_threads()),
            written: Mutex::default(),
        }
    }

    pub fn begin_read(&self) -> Timing {
        self.policy.reads.begin()
    }

    pub fn begin_write(&self) -> Timing {
        self.policy.writes.begin()
    }

    /// Whether any block of this size would be compressed just now.
    pub fn is_active(&self, block_bytes: usize) -> bool {
        self.policy.saving_min(block_bytes).is_some()
    }

    /// Covers all the blocks that were offered to [`Self::compress`].
    pub fn totals(&self) -> Totals {
        *self.written.lock()
    }

    /// Appends the compressed block to `out`, which is shorter than the block. Returns false, and
    /// appends nothing, if the block should be stored raw.
    pub fn compress(&self, block: &[Span], out: &mut Vec<u8>) -> bool {
        let (len, start) = (spans::len(block), out.len());
        let is_compressed = self.encode(block, out).is_some() && out.len() - start < len;
        if !is_compressed {
            out.truncate(start);
        }
        let mut written = self.written.lock();
        written.raw_bytes += len as u64;
        written.stored_bytes += if is_compressed { out.len() - start } else { len } as u64;
        is_compressed
    }

    fn encode(&self, block: &[Span], out: &mut Vec<u8>) -> Option<()> {
        let len = spans::len(block);
        let saving_min = self.policy.saving_min(len)?;
        let plan: Vec<_> = pieces(len).map(|at| (at.clone(), estimate(block, at))).collect();
        let saved: f64 = plan.iter().map(|(at, guess)| at.len() as f64 * guess.saving).sum();
        if saved < saving_min * len as f64 {
            return None;
        }
        out.try_reserve(len + plan.len()).ok()?;
        plan.into_iter().try_for_each(|(at, guess)| {
            let width = (guess.saving >= policy::SAVING_MIN).then_some(guess.width);
            self.encoders.with(at.len(), |encoder, piece| {
                spans::read_at(block, at.start, piece);
                encoder.encode(piece, width, out);
                Some(())
            })
        })
    }

    /// Fills the block. Returns false if `stored` is malformed. Other damage gives wrong bytes,
    /// which the caller's checksum must catch.
    pub fn decompress(&self, mut stored: &[u8], block: &[Span]) -> bool {
        let decoded = pieces(spans::len(block)).try_for_each(|at| {
            self.decoders.with(at.len(), |decoder, piece| {
                decoder.decode(&mut stored, piece)?;
                spans::write_at(block, at.start, piece);
                Some(())
            })
        });
        decoded.is_some() && stored.is_empty()
    }
}

fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PIECE_BYTES).map(move |start| start..len.min(start + PIECE_BYTES))
}

/// A fixed number of encoders or decoders, each with a buffer for one piece. Their number bounds
/// both the cores and the memory that the codec takes.
struct Coders<T> {
    idle: Receiver<(T, Vec<u8>)>,
    give_back: Sender<(T, Vec<u8>)>,
}

impl<T: Default> Coders<T> {
    fn new(count: usize) -> Self {
        let (give_back, idle) = crossbeam_channel::bounded(count);
        while give_back.try_send(Default::default()).is_ok() {}
        Self { idle, give_back }
    }

    fn with(&self, len: usize, work: impl FnOnce(&mut T, &mut [u8]) -> Option<()>) -> Option<()> {
        let (mut coder, mut buffer) = self.idle.recv().ok()?;
        buffer.resize(len.max(buffer.len()), 0);
        let result = work(&mut coder, &mut buffer[..len]);
        let _ = self.give_back.send((coder, buffer));
        result
    }
}
