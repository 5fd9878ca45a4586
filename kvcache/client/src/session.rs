//! One session with one daemon.
//!
//! Dropping it closes the pool socket, which ends its leases. Whatever copies holds a reference to
//! it, so that cannot happen under a copy.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvcache_proto::pool_socket::{Greeting, receive};
use kvcache_proto::v1::{self, kv_cache_client::KvCacheClient};
use kvcache_proto::{
    HTTP2_WINDOW_BYTES, PROTOCOL_VERSION, RESPONSE_BYTES_MAX, VersionMismatch, socket_path,
};
use kvcache_transfer::Direction;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::SetOnce;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use crate::pool::{Pool, PoolUse};
use crate::{Error, Identity};

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const SECOND_CHANCE: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) struct Session {
    pub id: u64,
    pub pool: Arc<Pool>,
    rpc: KvCacheClient<Channel>,
    pool_socket: UnixStream,
    failure: SetOnce<Error>,
    /// Calls that nobody waits for any more.
    overdue: AtomicUsize,
}

pub(crate) struct Grant {
    pub reply: v1::BeginResponse,
    /// The blocks to copy, unless they are the run after the skipped ones.
    pub places: Option<Vec<u32>>,
}

async fn with_deadline<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or(Err(Error::Timeout))
}

/// A gRPC channel to the daemon, with no session.
pub async fn connect_grpc(socket: &Path) -> Result<Channel, Error> {
    (socket_path::validate(socket).and_then(|()| socket_path::check_owner(socket)))
        .map_err(|error| Error::connect(socket, &error))?;
    let connect = async {
        Endpoint::from_shared(format!("unix://{}", socket.display()))?
            .initial_stream_window_size(HTTP2_WINDOW_BYTES)
            .initial_connection_window_size(HTTP2_WINDOW_BYTES)
            .connect()
            .await
    };
    connect.await.map_err(|error| {
        let first: &dyn std::error::Error = &error;
        let mut causes = std::iter::successors(Some(first), |error| error.source());
        match causes.find_map(|cause| cause.downcast_ref()) {
            Some(cause) => Error::connect(socket, cause),
            None => Error::Connect(socket.into(), error.to_string()),
        }
    })
}

pub async fn fetch_status(socket: &Path) -> Result<v1::StatusResponse, Error> {
    with_deadline(async {
        let mut rpc = KvCacheClient::new(connect_grpc(socket).await?)
            .max_decoding_message_size(RESPONSE_BYTES_MAX);
        Ok(rpc.status(v1::StatusRequest {}).await?.into_inner())
    })
    .await
}

impl Session {
    pub async fn open(
        socket: &Path,
        identity: &Identity,
        usage: &PoolUse,
        earlier: Option<&Pool>,
    ) -> Result<Self, Error> {
        with_deadline(async {
            let channel = connect_grpc(socket).await?;
            let mut rpc = KvCacheClient::new(channel).max_decoding_message_size(RESPONSE_BYTES_MAX);
            let (pool_socket, greeting) = greet(&socket_path::pool(socket)).await?;
            let request = v1::AttachRequest {
                protocol_version: PROTOCOL_VERSION,
                session: greeting.session,
                name: identity.name.clone(),
                namespace: identity.namespace.clone().map(Into::into),
                engine_capacity_tokens: identity.engine_capacity_tokens,
                gpu: usage.hbm_gpu().into(),
                drops_segments: true,
            };
            let attached = rpc.attach(request).await?.into_inner();
            if attached.pool_epoch != greeting.pool_epoch {
                return Err(Error::Lost("the pool was replaced while attaching".into()));
            }
            let (pool, failure) = (Pool::new(usage, attached, earlier).into(), SetOnce::new());
            Ok(Self { id: greeting.session, pool, rpc, pool_socket, failure, overdue: 0.into() })
        })
        .await
    }

    /// Takes in pool segments until the session is of no more use, and returns the reason.
    pub async fn run(&self) -> Error {
        let take_segments = async {
            loop {
                let receive = || receive(self.pool_socket.as_fd());
                match self.pool_socket.async_io(Interest::READABLE, receive).await {
                    Ok(Some((_, Some(index), segment))) => {
                        self.pool.replace(index as usize, &segment)?
                    }
                    Ok(Some((tier, None, segment))) => self.pool.add(tier, segment)?,
                    Ok(None) => return Err(Error::Lost("it has stopped".into())),
                    Err(error) => return Err(Error::Lost(error.to_string())),
                }
            }
        };
        tokio::select! {
            result = take_segments => {
                let Err::<std::convert::Infallible, _>(error) = result;
                error
            }
            failure = self.failure.wait() => failure.clone(),
        }
    }

    /// Makes one call. If its outcome is unknown the daemon may hold a lease that we never heard
    /// of, so the session is given up, which releases it.
    pub async fn call<
        R: Clone,
        T,
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    >(
        &self,
        request: R,
        call: impl Fn(KvCacheClient<Channel>, R) -> F,
    ) -> Result<T, Error> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let attempts = async {
            let reply = match call(self.rpc.clone(), request.clone()).await {
                Err(status) if was_turned_away(&status) => call(self.rpc.clone(), request).await,
                reply => reply,
            };
            Ok(reply?.into_inner())
        };
        let result = with_deadline(attempts).await;
        if let Err(error @ (Error::Timeout | Error::Lost(_))) = &result {
            let _ = self.failure.set(error.clone());
        }
        result
    }

    pub async fn begin(
        self: Arc<Self>,
        direction: Direction,
        is_sparse: bool,
        request: v1::BeginRequest,
    ) -> Result<Grant, Error> {
        let run = |reply| Grant { reply, places: None };
        let begin = self.call(request, move |mut rpc, request| async move {
            Ok(match (direction, is_sparse) {
                (Direction::Load, false) => rpc.begin_load(request).await?.map(run),
                (Direction::Store, false) => rpc.begin_store(request).await?.map(run),
                (Direction::Load, true) => rpc.begin_sparse_load(request).await?.map(run),
                (Direction::Store, true) => rpc.begin_sparse_store(request).await?.map(|reply| {
                    Grant { reply: reply.grant.unwrap_or_default(), places: Some(reply.places) }
                }),
            })
        });
        begin.await
    }

    pub async fn finish(self: Arc<Self>, lease: u64, copied: bool) -> Result<(), Error> {
        let request = v1::FinishRequest { session: self.id, lease, copied };
        self.call(request, |mut rpc, request| async move { rpc.finish(request).await })
            .await
            .map(drop)
    }

    pub fn is_overdue(&self) -> bool {
        self.overdue.load(Ordering::Relaxed) > 0
    }

    /// Waits for `call` for at most `patience`. It then goes on alone, and gives back unused any
    /// lease that it gets, so that a slow answer costs one job and not the session.
    pub async fn within<T: Send + 'static>(
        self: &Arc<Self>,
        patience: Option<Duration>,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
        lease_of: fn(T) -> Option<u64>,
    ) -> Result<T, Error> {
        let Some(patience) = patience else { return call.await };
        let mut call = Box::pin(call);
        // Two waits, since the first also runs out if it is this process that was held up.
        for wait in [patience.saturating_sub(SECOND_CHANCE), SECOND_CHANCE] {
            if let Ok(result) = timeout(wait, &mut call).await {
                return result;
            }
        }
        self.overdue.fetch_add(1, Ordering::Relaxed);
        let session = Arc::clone(self);
        tokio::spawn(async move {
            let lease = call.await.ok().and_then(lease_of);
            session.overdue.fetch_sub(1, Ordering::Relaxed);
            if let Some(lease) = lease {
                let _ = session.finish(lease, false).await;
            }
        });
        Err(Error::Overdue)
    }
}

/// Whether a call never reached the daemon, as when one that hands over closes its connections.
fn was_turned_away(status: &tonic::Status) -> bool {
    let first: &dyn std::error::Error = status;
    let mut causes = std::iter::successors(Some(first), |error| error.source());
    // HTTP/2 gives a server's GOAWAY as the error only of calls that the server did not take.
    let met_goaway = causes.any(|cause| {
        cause.downcast_ref::<h2::Error>().is_some_and(|own| own.is_go_away() && own.is_remote())
    });
    met_goaway || [Code::Cancelled, Code::Unavailable].contains(&status.code())
}

async fn greet(path: &Path) -> Result<(UnixStream, Greeting), Error> {
    let failed = |error| Error::connect(path, &error);
    let mut stream = UnixStream::connect(path).await.map_err(failed)?;
    let mut bytes = [0; Greeting::BYTES];
    stream.read_exact(&mut bytes).await.map_err(failed)?;
    match Greeting::decode(&bytes) {
        None => Err(Error::Connect(path.into(), "it is not a kvcache daemon".into())),
        Some(Greeting { protocol_version: daemon, .. }) if daemon != PROTOCOL_VERSION => {
            Err(VersionMismatch { client: PROTOCOL_VERSION, daemon }.into())
        }
        Some(greeting) => Ok((stream, greeting)),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixListener;

    use super::*;

    /// The status of a call whose server says that it took calls up to `last_stream`, and hangs up.
    async fn after_goaway(last_stream: u8) -> tonic::Status {
        const PREFACE_BYTES: usize = 24;
        const HEADERS: u8 = 1;
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        tokio::spawn(async move {
            let (mut stream, mut frame) = (listener.accept().await.unwrap().0, [0; 9]);
            stream.read_exact(&mut [0; PREFACE_BYTES]).await.unwrap();
            while frame[3] != HEADERS {
                stream.read_exact(&mut frame).await.unwrap();
                stream.read_exact(&mut vec![0; frame[2].into()]).await.unwrap();
            }
            let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
            let goaway = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, 0];
            stream.write_all(&[&settings[..], &goaway].concat()).await.unwrap();
            stream.shutdown().await.unwrap();
            let _ = stream.read_to_end(&mut Vec::new()).await;
        });
        let mut rpc = KvCacheClient::new(connect_grpc(&socket).await.unwrap());
        rpc.status(v1::StatusRequest {}).await.unwrap_err()
    }

    #[tokio::test]
    async fn a_call_is_repeated_after_a_goaway_only_if_the_server_did_not_take_it() {
        let (refused, taken) = (after_goaway(0).await, after_goaway(1).await);
        assert_eq!(refused.message(), "h2 protocol error: http2 error");
        assert!(was_turned_away(&refused));
        assert!(!was_turned_away(&taken), "{taken:?}");
    }
}
