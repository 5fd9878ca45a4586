//! The pool socket: a greeting, then one byte with a descriptor for each segment, in order.
//!
//! A client sends nothing. Its session, with all its leases, ends when it closes the socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const MAGIC: [u8; 4] = *b"KVCP";
/// This byte is followed by the number of the DRAM segment that its descriptor replaces.
const REPLACEMENT: u8 = b'R';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub protocol_version: u32,
    pub pool_epoch: u64,
    pub session: u64,
}

impl Greeting {
    pub const BYTES: usize = 24;

    pub fn encode(self) -> Vec<u8> {
        let (epoch, session) = (self.pool_epoch.to_le_bytes(), self.session.to_le_bytes());
        [&MAGIC[..], &self.protocol_version.to_le_bytes(), &epoch, &session].concat()
    }

    /// Returns `None` if the bytes are not from a kvcache daemon.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let (version, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (epoch, session) = rest.split_first_chunk()?;
        Some(Self {
            protocol_version: u32::from_le_bytes(*version),
            pool_epoch: u64::from_le_bytes(*epoch),
            session: u64::from_le_bytes(*session.first_chunk()?),
        })
    }
}

/// The byte that comes with a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum SegmentKind {
    Dram = b'S',
    /// Sent only to a client that names its GPU.
    Hbm = b'H',
}

pub fn send_segment(
    socket: BorrowedFd<'_>,
    kind: SegmentKind,
    segment: BorrowedFd<'_>,
) -> io::Result<()> {
    send(socket, &[kind as u8], segment)
}

/// Send this only to a client that set `drops_segments` in its `Attach`.
pub fn send_replacement(
    socket: BorrowedFd<'_>,
    index: u32,
    segment: BorrowedFd<'_>,
) -> io::Result<()> {
    send(socket, &[&[REPLACEMENT], &index.to_le_bytes()[..]].concat(), segment)
}

fn send(socket: BorrowedFd<'_>, bytes: &[u8], segment: BorrowedFd<'_>) -> io::Result<()> {
    let descriptors = [segment];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// A message after the greeting.
#[derive(Debug)]
pub struct SegmentMessage {
    pub kind: SegmentKind,
    /// The number of the DRAM segment that this one replaces, if it does.
    pub replaces: Option<u32>,
    pub file: OwnedFd,
}

/// Returns `None` once the daemon has closed the socket.
pub fn receive_segment(socket: BorrowedFd<'_>) -> io::Result<Option<SegmentMessage>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let buffers = &mut [IoSliceMut::new(&mut byte)];
    if rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
        return Ok(None);
    }
    let segment = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let kind = if byte == [SegmentKind::Hbm as u8] { SegmentKind::Hbm } else { SegmentKind::Dram };
    let (mut index, replaces) = ([0; 4], byte == [REPLACEMENT]);
    // The number was sent together with the byte, so this read does not block.
    if replaces && rustix::io::read(socket, &mut index)? != index.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let replaces = replaces.then_some(u32::from_le_bytes(index));
    segment.map(|file| Some(SegmentMessage { kind, replaces, file })).ok_or_else(|| {
        io::Error::other("a pool segment came without its descriptor: raise the open-file limit")
    })
}
