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

/// Reads at most `limit` bytes of text from the start of a file.
pub(crate) fn read_start(path: &Path, limit: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {path:?}"))?;
    Ok(bytes)
}

/// Reads a whole file, and fails if its text is larger than `limit`.
pub fn read(path: &Path, limit: ByteSize) -> anyhow::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path, limit)?).into())
}

/// Like [`read`], but fails instead of replacing bytes that are not text.
pub fn read_exact(path: &Path, limit: ByteSize) -> anyhow::Result<String> {
    let text = String::from_utf8(read_bytes(path, limit)?).ok().filter(|text| !text.contains('\0'));
    text.with_context(|| format!("{path:?} is not text in UTF-8, or in UTF-16 with a BOM"))
}

fn read_bytes(path: &Path, limit: ByteSize) -> anyhow::Result<Vec<u8>> {
    let bytes = read_start(path, limit.0 + 1)?;
    ensure!(bytes.len() as u64 <= limit.0, "{path:?} is over the limit of {limit}");
    Ok(bytes)
}
