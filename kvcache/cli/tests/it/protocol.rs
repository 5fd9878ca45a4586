//! Clients written from docs/protocol.md, good and bad.

use std::io::Write;
use std::os::unix::net::UnixStream;

use kvcache_client::connect_grpc;
use kvcache_proto::v1::{self, kv_cache_client::KvCacheClient};
use kvcache_proto::{PROTOCOL_VERSION, REQUEST_BYTES_MAX};
use tonic_health::pb::{HealthCheckRequest, health_check_response, health_client::HealthClient};
use tonic_reflection::pb::v1 as reflection;

use crate::raw_client::{begin, open_session};
use crate::support::{Engine, TestHost, eventually};

#[tokio::test]
async fn health_and_reflection_answer() {
    use reflection::server_reflection_request::MessageRequest;

    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let channel = connect_grpc(&host.socket()).await.unwrap();
    for service in ["", "kvcache.v1.KVCache"] {
        let request = HealthCheckRequest { service: service.into() };
        let health = HealthClient::new(channel.clone()).check(request).await.unwrap();
        assert_eq!(health.get_ref().status(), health_check_response::ServingStatus::Serving);
    }
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = reflection::ServerReflectionRequest { host: String::new(), message_request };
    let mut client = reflection::server_reflection_client::ServerReflectionClient::new(channel);
    let replies = client.server_reflection_info(tokio_stream::once(request)).await.unwrap();
    let reply = replies.into_inner().message().await.unwrap();
    assert!(format!("{reply:?}").contains("kvcache.v1.KVCache"));
}

#[tokio::test]
async fn bad_calls_name_their_cause_and_change_nothing() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    let keys = engine.keys(1, 4);
    engine.store(&keys).unwrap();
    let (_stream, session) = open_session(&host);
    let channel = connect_grpc(&host.socket()).await.unwrap();
    let mut rpc = KvCacheClient::new(channel.clone());
    let names =
        |status: tonic::Status, cause: &str| assert!(status.message().contains(cause), "{status}");

    let newer = v1::AttachRequest { protocol_version: PROTOCOL_VERSION + 1, ..Default::default() };
    names(rpc.attach(newer).await.unwrap_err(), "client speaks version 2 and the daemon version 1");
    for (bytes, cause) in [
        (33, "not a whole number of 32-byte keys"),
        (9 << 20, "exceed the limit of 262144"),
        (REQUEST_BYTES_MAX + 32, "too large"),
    ] {
        let request = v1::LookupRequest { keys: vec![0; bytes].into(), ..Default::default() };
        names(rpc.lookup(request).await.unwrap_err(), cause);
    }
    let good = || begin(&engine, session, &keys);
    let mut other_shape = good();
    other_shape.namespace.as_mut().unwrap().shard_bytes = vec![8192];
    for (request, cause) in [
        (v1::BeginRequest { session: 1, ..good() }, "unknown session"),
        (v1::BeginRequest { namespace: None, ..good() }, "namespace is missing"),
        (v1::BeginRequest { shard: 7, ..good() }, "shard 7 is out of range"),
        (begin(&engine, session, &[keys[0], keys[2]]), "not consecutive"),
        (other_shape, "other block or shard sizes"),
    ] {
        names(rpc.begin_load(request.clone()).await.unwrap_err(), cause);
        names(rpc.begin_store(request).await.unwrap_err(), cause);
    }
    let finish = v1::FinishRequest { session, lease: 99, copied: true };
    names(rpc.finish(finish).await.unwrap_err(), "no lease 99");

    // Field 1 as a number, where the daemon expects bytes.
    let mut raw = tonic::client::Grpc::new(channel);
    raw.ready().await.unwrap();
    let path = "/kvcache.v1.KVCache/Lookup".parse().unwrap();
    let codec = tonic_prost::ProstCodec::<_, v1::LookupResponse>::default();
    let malformed = tonic::Request::new(v1::LookupResponse { hit_blocks: 5, ..Default::default() });
    names(raw.unary(malformed, path, codec).await.unwrap_err(), "failed to decode");
    UnixStream::connect(host.socket()).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();

    assert_eq!(host.status().unwrap()["leases"], 0);
    assert_eq!(engine.load(&keys), Ok(4));
}

#[tokio::test]
async fn a_lease_outlasts_its_grpc_connection_and_ends_with_its_session() {
    let host = TestHost::new();
    let _daemon = host.serve("64KiB");
    let engine = Engine::attach(&host.socket(), 16, 4096);
    let (held, other) = (engine.keys(1, 16), engine.keys(2, 16));
    engine.store(&held).unwrap();
    let (stream, session) = open_session(&host);
    let mut rpc = KvCacheClient::new(connect_grpc(&host.socket()).await.unwrap());
    assert_eq!(rpc.begin_load(begin(&engine, session, &held)).await.unwrap().get_ref().blocks, 16);
    drop(rpc);
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;

    assert_eq!((engine.store(&other), engine.load(&held)), (Ok(0), Ok(16)));
    drop(stream);
    eventually(|| engine.store(&other) == Ok(16));
}
