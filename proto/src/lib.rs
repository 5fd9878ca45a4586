//! What the daemon and its clients agree on. docs/protocol.md describes it.

mod convert;
pub mod pool_socket;
pub mod socket_path;
pub mod user_path;

pub use convert::parse_keys;

pub mod v1 {
    tonic::include_proto!("kvcache.v1");
}

/// The encoded `FileDescriptorSet`, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Raised only by a change that an older peer would misread.
pub const PROTOCOL_VERSION: u32 = 1;

/// Four million tokens at 16 a block.
pub const KEYS_PER_CALL_MAX: usize = 1 << 18;
pub const PARTS_MAX: usize = 16;
pub const REQUEST_BYTES_MAX: usize = 16 << 20;
/// Room for the most keys, each with the most extents.
pub const RESPONSE_BYTES_MAX: usize = 128 << 20;
/// With HTTP/2's defaults, a long prompt's keys would take several frames and round trips.
pub const HTTP2_WINDOW_BYTES: u32 = 16 << 20;
pub const HTTP2_FRAME_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "protocol mismatch: the client speaks version {client} and the daemon version {daemon}; \
     install the same kvcache release on both sides"
)]
pub struct VersionMismatch {
    pub client: u32,
    pub daemon: u32,
}
