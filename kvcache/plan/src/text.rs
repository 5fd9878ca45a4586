//! Opens users' files: gzipped or not, in UTF-8 or UTF-16, with or without a BOM.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use kvcache_core::ByteSize;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) fn open(path: &Path) -> io::Result<impl BufRead> {
    let mut file = BufReader::new(File::open(path)?);
    let content: Box<dyn Read> = if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(content);
    Ok(BufReader::with_capacity(1 << 16, text))
}

/// At most `limit` bytes from the start of a file, and whether that is all of it.
pub(crate) fn read_start(path: &Path, limit: ByteSize) -> anyhow::Result<(String, bool)> {
    let mut bytes = Vec::new();
    (open(path).and_then(|file| file.take(limit.0 + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {path:?}"))?;
    Ok((String::from_utf8_lossy(&bytes).into(), bytes.len() as u64 <= limit.0))
}

/// A whole file, unless it has more than `limit`.
pub fn read(path: &Path, limit: ByteSize) -> anyhow::Result<String> {
    let (text, whole) = read_start(path, limit)?;
    ensure!(whole, "{path:?} is over the limit of {limit}");
    Ok(text)
}
