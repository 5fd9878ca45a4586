//! Reads the text of a prompt from a file.

use std::path::Path;

use anyhow::ensure;
use kvcache_core::ByteSize;

/// This is several million tokens, which is more than any model takes.
const FILE_BYTES_MAX: ByteSize = ByteSize(16 << 20);

/// Line ends become LF, as they do when Python reads a text file, unless `keeps_crlf` is set.
pub fn read(path: &Path, keeps_crlf: bool) -> anyhow::Result<String> {
    let text = kvcache_plan::read_exact_text(path, FILE_BYTES_MAX)?;
    ensure!(!text.trim().is_empty(), "{path:?} is empty");
    if keeps_crlf || !text.contains('\r') {
        return Ok(text);
    }
    tracing::warn!(
        "the line ends of {path:?} are sent as LF. If your clients send them unchanged, give --keep-crlf"
    );
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
