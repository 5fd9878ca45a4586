//! A client written from docs/protocol.md, which can stop between any two steps.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use kvcache_client::{Direction, connect_grpc};
use kvcache_core::Key;
use kvcache_proto::pool_socket::{Greeting, receive_segment};
use kvcache_proto::socket_path;
use kvcache_proto::v1::{self, kv_cache_client::KvCacheClient};
use kvcache_transfer::Memory;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;

use crate::support::{Engine, TIMEOUT, TestHost};

pub fn open_session(host: &TestHost) -> (UnixStream, u64) {
    let mut stream = UnixStream::connect(socket_path::pool(&host.socket())).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut greeting = [0; Greeting::BYTES];
    stream.read_exact(&mut greeting).unwrap();
    (stream, Greeting::decode(&greeting).unwrap().session)
}

pub fn begin(engine: &Engine, session: u64, keys: &[Key]) -> v1::BeginRequest {
    v1::BeginRequest {
        session,
        namespace: Some(engine.namespace.clone().into()),
        shard: 0,
        keys: keys.concat().into(),
        parent: engine.namespace.digest.to_vec().into(),
        ..Default::default()
    }
}

/// This client runs nothing between its calls, as if its process were frozen.
pub struct RawClient {
    pub runtime: Runtime,
    pub channel: Channel,
    pub stream: UnixStream,
    pub session: u64,
    first_segment: Memory,
}

impl RawClient {
    pub fn connect(host: &TestHost) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let channel = runtime.block_on(connect_grpc(&host.socket())).unwrap();
        let (stream, session) = open_session(host);
        let segment = receive_segment(stream.as_fd()).unwrap().unwrap().file;
        let first_segment = Memory::map_segment(segment.as_fd()).unwrap();
        Self { runtime, channel, stream, session, first_segment }
    }

    pub fn rpc(&self) -> KvCacheClient<Channel> {
        KvCacheClient::new(self.channel.clone())
    }

    /// Asks for a lease in the namespace of `engine`.
    pub fn lease(&self, direction: Direction, engine: &Engine, keys: &[Key]) -> v1::BeginResponse {
        self.call(direction, begin(engine, self.session, keys))
    }

    pub fn call(&self, direction: Direction, request: v1::BeginRequest) -> v1::BeginResponse {
        let reply = match direction {
            Direction::Load => self.runtime.block_on(self.rpc().begin_load(request)),
            Direction::Store => self.runtime.block_on(self.rpc().begin_store(request)),
        };
        reply.unwrap().into_inner()
    }

    pub fn transfer(
        &self,
        request: v1::TransferRequest,
    ) -> Result<Vec<v1::CursorGrant>, tonic::Status> {
        Ok(self.runtime.block_on(self.rpc().transfer(request))?.into_inner().grants)
    }

    pub fn finish(&self, grant: &v1::BeginResponse) {
        self.finish_for(self.session, grant);
    }

    pub fn finish_for(&self, session: u64, grant: &v1::BeginResponse) {
        let lease = grant.lease.unwrap();
        let request = v1::FinishRequest { session, lease, copied: true };
        self.runtime.block_on(self.rpc().finish(request)).unwrap();
    }

    pub fn read(&self, grant: &v1::BeginResponse) -> Vec<u8> {
        let read = |extent: &v1::Extent| {
            let mut bytes = vec![0; extent.length as usize];
            self.first_segment.read(extent.offset as usize, &mut bytes);
            bytes
        };
        grant.extents.iter().flat_map(read).collect()
    }

    pub fn write(&self, grant: &v1::BeginResponse, mut bytes: &[u8]) {
        for extent in &grant.extents {
            let part = bytes.split_off(..extent.length as usize).unwrap();
            self.first_segment.write(extent.offset as usize, part);
        }
    }
}
