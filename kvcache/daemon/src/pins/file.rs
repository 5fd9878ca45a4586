//! The file of pins in the disk tier's folder. docs/guides/tiers.md describes its format.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use kvcache_core::{KEY_BYTES, Key};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::state::pins::SavedPin;

pub(super) const NAME: &str = "kvcache-pins";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 32;
/// This holds the keys of far more blocks than half of any pool.
const FILE_BYTES_MAX: u64 = 1 << 30;

/// Later releases must read these messages: add fields only at the end.
#[derive(Message)]
struct Contents {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(message, repeated)]
    pins: Vec<Record>,
}

#[derive(Message)]
struct Record {
    #[prost(bytes = "vec", tag = "1")]
    name: Vec<u8>,
    #[prost(uint64)]
    expires_unix_ms: u64,
    #[prost(message, repeated)]
    parts: Vec<Part>,
}

#[derive(Message)]
struct Part {
    #[prost(bytes = "vec", tag = "1")]
    namespace: Vec<u8>,
    #[prost(bytes = "vec")]
    keys: Vec<u8>,
}

/// A missing or damaged file has no pins. An error means that the file must not be replaced.
pub(super) fn read(path: &Path) -> io::Result<Vec<SavedPin>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?.take(FILE_BYTES_MAX).read_to_end(&mut bytes)?,
    };
    let intact =
        bytes.split_last_chunk::<CHECKSUM_BYTES>().filter(|(body, sum)| checksum(body) == **sum);
    let contents = intact.and_then(|(body, _)| Contents::decode(body).ok());
    if contents.as_ref().is_some_and(|contents| contents.version > VERSION) {
        return Err(io::Error::other("a later release of kvcache wrote it"));
    }
    let pins = contents.and_then(|contents| contents.pins.iter().map(Record::parse).collect());
    Ok(pins.unwrap_or_else(|| {
        tracing::warn!("{} is damaged, so its pins are lost: pin them again", path.display());
        Vec::new()
    }))
}

/// A crash leaves either the old file or the new one. Without pins there is no file.
pub(super) fn write(path: &Path, pins: &[SavedPin]) -> io::Result<()> {
    if pins.is_empty() {
        return remove(path);
    }
    let body = Contents { version: VERSION, pins: pins.iter().map(Record::of).collect() };
    let (body, new_path) = (body.encode_to_vec(), path.with_extension("new"));
    remove(&new_path)?;
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&new_path)?;
    file.write_all(&body)?;
    file.write_all(&checksum(&body))?;
    file.sync_all()?;
    fs::rename(new_path, path)
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn checksum(body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    Sha256::digest(body).into()
}

impl Record {
    fn of(pin: &SavedPin) -> Self {
        let part = |(namespace, keys): &(Key, Vec<Key>)| Part {
            namespace: namespace.to_vec(),
            keys: keys.concat(),
        };
        let expires = pin.expires.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self {
            name: pin.name.to_vec(),
            expires_unix_ms: expires.as_millis() as u64,
            parts: pin.parts.iter().map(part).collect(),
        }
    }

    fn parse(&self) -> Option<SavedPin> {
        let part = |Part { namespace, keys }: &Part| {
            Some((namespace[..].try_into().ok()?, keys.as_chunks::<KEY_BYTES>().0.to_vec()))
        };
        let expires = Duration::from_millis(self.expires_unix_ms);
        Some(SavedPin {
            name: self.name[..].try_into().ok()?,
            expires: SystemTime::UNIX_EPOCH.checked_add(expires)?,
            parts: self.parts.iter().map(part).collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes_and_a_later_version_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(NAME);
        let expires = SystemTime::UNIX_EPOCH + Duration::from_millis(100);
        let pins = [SavedPin { name: [7; 32], expires, parts: vec![([8; 32], vec![[9; 32]])] }];
        let record = [&[10, 32][..], &[7; 32], &[16, 100, 26, 68, 10, 32], &[8; 32], &[18, 32]];
        let file_of = |version| {
            let body = [&[8, version, 18, 106][..], &record.concat(), &[9; 32]].concat();
            [&body[..], &checksum(&body)].concat()
        };
        write(&path, &pins).unwrap();
        assert_eq!(fs::read(&path).unwrap(), file_of(1));
        assert_eq!(read(&path).unwrap(), pins);
        fs::write(&path, file_of(2)).unwrap();
        assert!(read(&path).unwrap_err().to_string().contains("later release"));
    }
}
