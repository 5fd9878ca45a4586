//! One session with one daemon.
//!
//! Dropping a session closes the pool socket, which ends its leases. A thread that copies holds a
//! reference to the session, so that cannot happen during a copy.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use kvcache_core::Namespace;
use kvcache_proto::pool_socket::{Greeting, receive_segment};
use kvcache_proto::v1::{self, kv_cache_client::KvCacheClient};
use kvcache_proto::{
    HTTP2_WINDOW_BYTES, PROTOCOL_VERSION, RESPONSE_BYTES_MAX, check_daemon_version, socket_path,
};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::SetOnce;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use crate::error::Error;
use crate::pool::{Pool, PoolUse};
use crate::timeouts::CALL_TIMEOUT;

const SECOND_CHANCE: Duration = Duration::from_millis(5);

/// What a client tells the daemon about itself.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: String,
    /// One client of each engine sets this, to announce the engine.
    pub namespace: Option<Namespace>,
    pub engine_capacity_tokens: u64,
    /// What went into the namespace's digest, by name.
    pub settings: BTreeMap<String, String>,
}

#[derive(Debug)]
pub(crate) struct Session {
    pub id: u64,
    pub pool: Arc<Pool>,
    rpc: KvCacheClient<Channel>,
    pool_socket: UnixStream,
    failure: SetOnce<Error>,
    /// The number of calls that timed out and are still unanswered.
    overdue_calls: AtomicUsize,
    last_cursor: AtomicU64,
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
            check_daemon_version(rpc.status(v1::StatusRequest {}).await?.get_ref())?;
            let (pool_socket, greeting) = greet(&socket_path::pool(socket)).await?;
            let request = v1::AttachRequest {
                protocol_version: PROTOCOL_VERSION,
                session: greeting.session,
                name: identity.name.clone(),
                namespace: identity.namespace.clone().map(Into::into),
                engine_capacity_tokens: identity.engine_capacity_tokens,
                gpu: usage.hbm_gpu().into(),
                drops_segments: true,
                settings: identity.settings.clone(),
            };
            let attached = rpc.attach(request).await?.into_inner();
            if attached.pool_epoch != greeting.pool_epoch {
                return Err(Error::Lost("the pool was replaced while attaching".into()));
            }
            let pool = Pool::new(usage, attached, earlier).into();
            let (id, (failure, overdue_calls, last_cursor)) =
                (greeting.session, Default::default());
            Ok(Self { id, pool, rpc, pool_socket, failure, overdue_calls, last_cursor })
        })
        .await
    }

    /// Maps the segments that the daemon sends until the session fails, and returns the reason.
    pub async fn run(&self) -> Error {
        let take_segments = async {
            loop {
                let receive = || receive_segment(self.pool_socket.as_fd());
                match self.pool_socket.async_io(Interest::READABLE, receive).await {
                    Ok(Some(segment)) => self.pool.receive(segment)?,
                    Ok(None) => return Err(Error::Lost("it has stopped".into())),
                    Err(error) => return Err(Error::Lost(error.to_string())),
                }
            }
        };
        tokio::select! {
            result = take_segments => {
                let Err::<std::convert::Infallible, _>(error) = result;
                self.fail(error)
            }
            failure = self.failure.wait() => failure.clone(),
        }
    }

    /// Ends the session: every later call fails, and the client opens a new one.
    pub fn fail(&self, error: Error) -> Error {
        let _ = self.failure.set(error.clone());
        error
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
                Err(status) if was_not_processed(&status) => call(self.rpc.clone(), request).await,
                reply => reply,
            };
            Ok(reply?.into_inner())
        };
        let result = with_deadline(attempts).await;
        if let Err(error @ (Error::Timeout | Error::Lost(_))) = &result {
            self.fail(error.clone());
        }
        result
    }

    pub fn new_cursor(&self) -> u64 {
        self.last_cursor.fetch_add(1, Ordering::Relaxed)
    }

    /// Makes a `Transfer` call, and returns a grant for each of its requests.
    ///
    /// After `time_limit` the call goes on in the background, and whatever it is granted is given
    /// back unused. A slow answer thus costs these jobs, but not the session.
    pub async fn transfer(
        self: Arc<Self>,
        mut request: v1::TransferRequest,
        time_limit: Option<Duration>,
    ) -> Result<Vec<v1::CursorGrant>, Error> {
        let cursors: Vec<_> = request.requests.iter().map(|request| request.cursor).collect();
        if self.overdue_calls.load(Ordering::Relaxed) > 0 {
            let open = request.requests.iter().filter(|request| request.open.is_none());
            request.close.extend(open.map(|request| request.cursor));
            if !request.finish.is_empty() || !request.close.is_empty() {
                tokio::spawn(self.release(request.finish, request.close));
            }
            return Err(Error::Overdue);
        }
        let mut call = Box::pin(Arc::clone(&self).call_transfer(request));
        let Some(time_limit) = time_limit else { return call.await };
        // The first wait also times out if this process was itself stalled, so a short one follows.
        for wait in [time_limit.saturating_sub(SECOND_CHANCE), SECOND_CHANCE] {
            if let Ok(result) = timeout(wait, &mut call).await {
                return result;
            }
        }
        self.overdue_calls.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let grants = call.await.unwrap_or_default();
            self.overdue_calls.fetch_sub(1, Ordering::Relaxed);
            let leases = grants.into_iter().filter_map(|answer| answer.grant?.lease);
            let unused = leases.map(|lease| v1::FinishedLease { lease, copied: false });
            self.release(unused.collect(), cursors).await;
        });
        Err(Error::Overdue)
    }

    async fn call_transfer(
        self: Arc<Self>,
        request: v1::TransferRequest,
    ) -> Result<Vec<v1::CursorGrant>, Error> {
        let count = request.requests.len();
        let call =
            self.call(request, |mut rpc, request| async move { rpc.transfer(request).await });
        let error = match call.await {
            Ok(reply) if reply.grants.len() == count => return Ok(reply.grants),
            Ok(_) => Error::Lost("an answer has the wrong number of grants".into()),
            Err(error) => error,
        };
        // The failed call may have left leases open, and ending the session releases them.
        Err(self.fail(error))
    }

    /// Ends leases and closes cursors that no job uses any more.
    async fn release(self: Arc<Self>, finish: Vec<v1::FinishedLease>, close: Vec<u64>) {
        let request = v1::TransferRequest { session: self.id, finish, close, ..Default::default() };
        let _ = self.call_transfer(request).await;
    }
}

/// Whether the daemon never took the call, as happens when a takeover closes its connections.
fn was_not_processed(status: &tonic::Status) -> bool {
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
    let not_ours = || Error::Connect(path.into(), "it is not a kvcache daemon".into());
    Ok((stream, Greeting::decode(&bytes).ok_or_else(not_ours)?))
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
        assert!(was_not_processed(&refused));
        assert!(!was_not_processed(&taken), "{taken:?}");
    }
}
