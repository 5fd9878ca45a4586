//! The daemon's side of the protocol: the gRPC services, and the sessions on the pool socket.

mod admin;
mod service;
pub mod session;
mod transfer;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::Error;
use kvcache_proto::v1::admin_server::AdminServer;
use kvcache_proto::v1::kv_cache_server::KvCacheServer;
use kvcache_proto::{DESCRIPTORS, HTTP2_FRAME_BYTES, HTTP2_WINDOW_BYTES, REQUEST_BYTES_MAX};
use tokio::net::UnixListener;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Response, Status};

use crate::sockets;
use crate::state::State;

/// This limit is for one connection. A client queues any more calls.
const CALLS_AT_ONCE_MAX: u32 = 1024;
/// How long the calls in progress may take to end before a takeover.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
struct Service(Arc<State>);

fn refusal(error: Error) -> Status {
    let code = match error {
        Error::UnknownClient | Error::NamespaceConflict => Code::FailedPrecondition,
        Error::UnknownLease(_) => Code::NotFound,
        Error::TooManyLeases
        | Error::TooManyNamespaces
        | Error::TooManyPins
        | Error::PinsTooLarge { .. }
        | Error::TooManyQuotas => Code::ResourceExhausted,
        Error::InvalidNamespace(_) | Error::NoSuchShard { .. } | Error::BrokenChain => {
            Code::InvalidArgument
        }
    };
    Status::new(code, error.to_string())
}

/// Serves until `end` completes, and then asks clients to connect again. They wait in the
/// listener's queue for whichever daemon accepts next.
pub async fn serve_grpc<T>(
    listener: &UnixListener,
    state: &Arc<State>,
    end: impl Future<Output = T>,
) -> Result<T, Box<dyn std::error::Error + Send + Sync>> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<KvCacheServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let service = || Service(Arc::clone(state));
    let router = tonic::transport::Server::builder()
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .max_concurrent_streams(CALLS_AT_ONCE_MAX)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .add_service(KvCacheServer::new(service()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(AdminServer::new(service()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let (accepted, connections) = tokio::sync::mpsc::channel::<Result<_, Infallible>>(1);
    let accept = async move {
        while let Ok(permit) = accepted.reserve().await {
            permit.send(Ok(sockets::accept(|| listener.accept()).await.0));
        }
        std::future::pending().await
    };
    // The end of the stream starts the shutdown, so no connection that was accepted is lost.
    let connections = ReceiverStream::new(connections);
    let mut server =
        std::pin::pin!(router.serve_with_incoming_shutdown(connections, std::future::pending()));
    let ended = tokio::select! {
        result = &mut server => return Err(result.err().map_or("it has stopped".into(), Into::into)),
        ended = end => ended,
        never = accept => never,
    };
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, server).await;
    Ok(ended)
}
