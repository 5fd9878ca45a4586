//! What two daemons send each other. Later releases must read it: add fields only at the end.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use kvcache_core::{ByteSize, Snapshot};
use kvcache_proto::pool_socket::{SegmentKind, receive_segment, send_segment};
use kvcache_proto::v1;
use kvcache_tier::{Settings as TierSettings, disk, remote};
use prost::Message;

/// This rises only with a change that an older daemon would misread.
pub const VERSION: u32 = 1;
pub const PREPARED: u8 = b'P';
/// In place of the first `PREPARED`, this asks for a `Snapshot` of the blocks alone.
pub const SEND_BLOCKS: u8 = b'B';
pub const SERVING: u8 = b'S';

/// The first message. Descriptors follow it: the three listeners, the HTTP listener if there is
/// one, DRAM's segments, and each GPU's segments.
#[derive(Message)]
pub struct Offer {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    #[prost(string)]
    pub release: String,
    #[prost(fixed64)]
    pub pool_epoch: u64,
    #[prost(uint64)]
    pub dram_bytes: u64,
    #[prost(uint32, repeated)]
    pub numa_nodes: Vec<u32>,
    /// The NUMA node of each DRAM segment, or -1.
    #[prost(sint32, repeated)]
    pub segments: Vec<i32>,
    #[prost(uint32, repeated)]
    pub retired: Vec<u32>,
    #[prost(message, repeated)]
    pub gpus: Vec<Gpu>,
    #[prost(string)]
    pub policy: String,
    #[prost(bool)]
    pub has_http: bool,
    #[prost(bytes = "vec")]
    pub http_token_digest: Vec<u8>,
    #[prost(message, optional)]
    pub disk: Option<Disk>,
    #[prost(message, optional)]
    pub remote: Option<Remote>,
    /// Roughly how many blocks the snapshot will have.
    #[prost(uint32)]
    pub blocks: u32,
    /// Why the daemon cannot hand over now. Nothing else is then set, and nothing follows.
    #[prost(string)]
    pub refusal: String,
    /// The daemon understands `SEND_BLOCKS`.
    #[prost(bool)]
    pub can_send_blocks: bool,
}

#[derive(Message)]
pub struct Gpu {
    #[prost(string, tag = "1")]
    pub uuid: String,
    #[prost(message, repeated)]
    pub segments: Vec<v1::HbmSegment>,
}

#[derive(Message)]
pub struct Disk {
    #[prost(bytes = "vec", tag = "1")]
    pub folder: Vec<u8>,
    #[prost(uint64)]
    pub bytes: u64,
    #[prost(string)]
    pub io: String,
    #[prost(string, tag = "4")]
    pub compression: String,
}

#[derive(Message)]
pub struct Remote {
    #[prost(string, tag = "1")]
    pub url: String,
    #[prost(uint32, optional)]
    pub connections: Option<u32>,
    #[prost(uint64)]
    pub timeout_milliseconds: u64,
    #[prost(string, tag = "4")]
    pub compression: String,
    #[prost(uint64, optional)]
    pub bytes: Option<u64>,
}

/// The old daemon's state once it has stopped serving. The socket of each session follows it.
#[derive(Message)]
pub struct Contents {
    #[prost(message, optional, tag = "1")]
    pub cache: Option<Snapshot>,
    #[prost(message, repeated)]
    pub sessions: Vec<Session>,
    /// The new daemon's counters continue from this status.
    #[prost(message, optional)]
    pub status: Option<v1::StatusResponse>,
    /// By tier: the keys that wait to be written, joined.
    #[prost(btree_map = "string, bytes")]
    pub unwritten: std::collections::BTreeMap<String, Vec<u8>>,
    #[prost(message, repeated, tag = "8")]
    pub notes: Vec<crate::state::notes::Note>,
}

#[derive(Message)]
pub struct Session {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(string)]
    pub name: String,
    #[prost(message, optional)]
    pub namespace: Option<v1::Namespace>,
    #[prost(uint32, optional)]
    pub gpu: Option<u32>,
    #[prost(bool)]
    pub drops_segments: bool,
    #[prost(uint32)]
    pub sent_dram: u32,
    #[prost(uint32)]
    pub sent_hbm: u32,
    #[prost(uint32)]
    pub sent_retired: u32,
    #[prost(message, repeated)]
    pub cursors: Vec<Cursor>,
    #[prost(bool)]
    pub was_cleared: bool,
}

#[derive(Message)]
pub struct Cursor {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(message, required)]
    pub job: v1::Job,
    #[prost(uint32)]
    pub position: u32,
}

impl Offer {
    pub fn add_tier(&mut self, settings: &TierSettings) {
        match settings {
            TierSettings::Disk(disk::Settings { folder, size, io, compression }) => {
                let folder = folder.as_os_str().as_bytes().into();
                let (io, compression) = (io.to_string(), compression.to_string());
                self.disk = Some(Disk { folder, bytes: size.0, io, compression });
            }
            TierSettings::Remote(remote::Settings {
                address,
                size,
                connections,
                timeout,
                compression,
            }) => {
                self.remote = Some(Remote {
                    url: address.reveal().into(),
                    bytes: size.map(|size| size.0),
                    connections: connections.map(|count| count as u32),
                    timeout_milliseconds: timeout.as_millis() as u64,
                    compression: compression.to_string(),
                });
            }
        }
    }

    pub fn tiers(&self) -> Result<Vec<TierSettings>, kvcache_tier::Error> {
        let mut tiers = Vec::new();
        if let Some(Disk { folder, bytes, io, compression }) = &self.disk {
            let (folder, io) =
                (OsString::from_vec(folder.clone()).into(), io.parse().unwrap_or_default());
            let (size, compression) = (ByteSize(*bytes), compression.parse().unwrap_or_default());
            tiers.push(TierSettings::Disk(disk::Settings { folder, size, io, compression }));
        }
        if let Some(Remote { url, bytes, connections, timeout_milliseconds, compression }) =
            &self.remote
        {
            tiers.push(TierSettings::Remote(remote::Settings {
                address: url.parse()?,
                size: bytes.map(ByteSize),
                connections: connections.map(|count| count as usize),
                timeout: Duration::from_millis(*timeout_milliseconds),
                compression: compression.parse().unwrap_or_default(),
            }));
        }
        Ok(tiers)
    }
}

pub fn send<'a>(
    mut peer: &UnixStream,
    message: &impl Message,
    files: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> io::Result<()> {
    let bytes = message.encode_to_vec();
    peer.write_all(&(bytes.len() as u64).to_le_bytes())?;
    peer.write_all(&bytes)?;
    files.into_iter().try_for_each(|file| send_segment(peer.as_fd(), SegmentKind::Dram, file))
}

pub fn receive<T: Message + Default>(mut peer: &UnixStream) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    peer.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if peer.take(length).read_to_end(&mut bytes)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    T::decode(prost::bytes::Bytes::from(bytes)).map_err(io::Error::other)
}

pub fn receive_file(peer: &UnixStream) -> io::Result<OwnedFd> {
    Ok(receive_segment(peer.as_fd())?.ok_or(io::ErrorKind::UnexpectedEof)?.file)
}

pub fn expect(peer: &UnixStream, wanted: u8) -> io::Result<()> {
    expect_one_of(peer, &[wanted]).map(drop)
}

pub fn expect_one_of(mut peer: &UnixStream, wanted: &[u8]) -> io::Result<u8> {
    let mut byte = [0];
    peer.read_exact(&mut byte)?;
    Some(byte[0])
        .filter(|byte| wanted.contains(byte))
        .ok_or(io::Error::other("it is not a kvcache daemon"))
}

/// Why the other side is no longer there, in words.
pub fn cause(error: &io::Error) -> String {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => "the other daemon hung up".into(),
        TimedOut | WouldBlock => "the other daemon did not answer in time".into(),
        _ => error.to_string(),
    }
}
