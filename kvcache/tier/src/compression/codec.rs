//! The bytes of one compressed piece of a block. Every later release must still read them.
//!
//! In a floating-point number only the exponent is predictable. So one byte of each number, which
//! holds the exponent, goes through zstd's entropy coder, and the other bytes are kept as they are.

use zstd_safe::{CCtx, CParameter, DCtx, ParamSwitch};

/// A block is coded in pieces of this size, so that the codec's memory does not grow with it.
pub const PIECE_BYTES: usize = 256 << 10;

/// These settings turn off zstd's search for repeats, which costs time and finds none in KV data.
const ENTROPY_CODING_ONLY: [CParameter; 5] = [
    CParameter::CompressionLevel(1),
    CParameter::MinMatch(7),
    CParameter::HashLog(6),
    CParameter::TargetLength(128 << 10),
    CParameter::LiteralCompressionMode(ParamSwitch::Enable),
];
/// A piece that is not compressed starts with this, in place of a width.
const RAW: u8 = 0;

/// The size in bytes of the numbers in a piece. Any width restores any bytes exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// FP8, and anything else: every byte is coded.
    One = 1,
    /// bf16 and fp16.
    Two = 2,
    /// float32.
    Four = 4,
}

impl Width {
    pub const ALL: [Self; 3] = [Self::One, Self::Two, Self::Four];

    /// Takes from each number the eight bits below its sign, and leaves the others in `rest`.
    pub fn split(self, numbers: &[u8], exponents: &mut [u8], rest: &mut [u8]) {
        match self {
            Self::One => exponents.copy_from_slice(numbers),
            Self::Two => {
                for ((number, exponent), rest) in
                    numbers.as_chunks().0.iter().zip(exponents).zip(rest)
                {
                    [*rest, *exponent] = u16::from_le_bytes(*number).rotate_left(1).to_le_bytes();
                }
            }
            Self::Four => {
                let rest = rest.as_chunks_mut::<3>().0;
                for ((number, exponent), [a, b, c]) in
                    numbers.as_chunks().0.iter().zip(exponents).zip(rest)
                {
                    [*a, *b, *c, *exponent] =
                        u32::from_le_bytes(*number).rotate_left(1).to_le_bytes();
                }
            }
        }
    }

    fn join(self, exponents: &[u8], rest: &[u8], numbers: &mut [u8]) {
        match self {
            Self::One => numbers.copy_from_slice(exponents),
            Self::Two => {
                for ((number, &exponent), &rest) in
                    numbers.as_chunks_mut().0.iter_mut().zip(exponents).zip(rest)
                {
                    let rotated = u16::from(exponent) << 8 | u16::from(rest);
                    *number = rotated.rotate_right(1).to_le_bytes();
                }
            }
            Self::Four => {
                let rest = rest.as_chunks::<3>().0;
                for ((number, &exponent), &[a, b, c]) in
                    numbers.as_chunks_mut().0.iter_mut().zip(exponents).zip(rest)
                {
                    *number = u32::from_le_bytes([a, b, c, exponent]).rotate_right(1).to_le_bytes();
                }
            }
        }
    }
}

#[derive(Default)]
pub struct Encoder {
    context: Option<CCtx<'static>>,
    exponents: Vec<u8>,
    rest: Vec<u8>,
    frame: Vec<u8>,
}

impl Encoder {
    /// Appends the piece to `out`. It stays raw without a `width`, or if it does not shrink.
    pub fn encode(&mut self, piece: &[u8], width: Option<Width>, out: &mut Vec<u8>) {
        if width.and_then(|width| self.compress(piece, width, out)).is_none() {
            out.push(RAW);
            out.extend_from_slice(piece);
        }
    }

    fn compress(&mut self, piece: &[u8], width: Width, out: &mut Vec<u8>) -> Option<()> {
        if self.context.is_none() {
            let mut context = CCtx::try_create()?;
            for parameter in ENTROPY_CODING_ONLY {
                context.set_parameter(parameter).ok()?;
            }
            self.context = Some(context);
        }
        let count = piece.len() / width as usize;
        let (numbers, tail) = piece.split_at(count * width as usize);
        self.exponents.resize(count, 0);
        self.rest.resize(numbers.len() - count, 0);
        width.split(numbers, &mut self.exponents, &mut self.rest);
        self.frame.clear();
        self.frame.reserve(zstd_safe::compress_bound(count));
        let len = self.context.as_mut()?.compress2(&mut self.frame, &self.exponents).ok()?;
        (size_of::<u32>() + len < count).then(|| {
            let len = (len as u32).to_le_bytes();
            for part in [&[width as u8][..], &len, &self.frame, &self.rest, tail] {
                out.extend_from_slice(part);
            }
        })
    }
}

#[derive(Default)]
pub struct Decoder {
    context: Option<DCtx<'static>>,
    exponents: Vec<u8>,
}

impl Decoder {
    /// Fills `piece` from the start of `stored`, and advances `stored` past what it used.
    ///
    /// Every buffer's size follows from `piece`, and none from a length in the stored bytes.
    pub fn decode(&mut self, stored: &mut &[u8], piece: &mut [u8]) -> Option<()> {
        let kind = *stored.split_off_first()?;
        if kind == RAW {
            piece.copy_from_slice(stored.split_off(..piece.len())?);
            return Some(());
        }
        let width = Width::ALL.into_iter().find(|&width| width as u8 == kind)?;
        let len = u32::from_le_bytes(stored.split_off(..size_of::<u32>())?.try_into().ok()?);
        let frame = stored.split_off(..len as usize)?;
        let count = piece.len() / width as usize;
        let (numbers, tail) = piece.split_at_mut(count * width as usize);
        let rest = stored.split_off(..numbers.len() - count)?;
        tail.copy_from_slice(stored.split_off(..tail.len())?);
        if self.context.is_none() {
            self.context = DCtx::try_create();
        }
        self.exponents.resize(count, 0);
        let decoded = self.context.as_mut()?.decompress(&mut self.exponents[..], frame).ok()?;
        (decoded == count).then(|| width.join(&self.exponents, rest, numbers))
    }
}
