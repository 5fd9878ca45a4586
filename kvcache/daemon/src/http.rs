//! The HTTP listener: health and readiness for anyone, and metrics for those who may see them.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router, extract, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::task::{AbortHandle, JoinSet};

use crate::state::State;
use crate::token::{TOKEN_VARIABLE, Token};
use crate::{Error, metrics, session, status};

/// Past this the oldest is closed, so idle connections can neither use up the daemon's descriptors
/// nor lock out a health check.
const CONNECTIONS_MAX: usize = 128;
const REQUEST_HEAD_BYTES_MAX: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Http {
    listener: TcpListener,
    token: Option<Token>,
}

/// Whether a connection may see what is guarded, if there is no token.
#[derive(Clone, Copy)]
struct IsLocal(bool);

impl Http {
    pub fn bind(address: SocketAddr, token: Option<Token>) -> Result<Self, Error> {
        let failed = |error| Error::Http(address, error);
        let listener = TcpListener::bind(address).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        tracing::info!("metrics are at http://{address}/metrics");
        if token.is_some() {
            tracing::info!("HTTP needs the token for all but /healthz and /readyz");
        } else if !is_loopback(address) {
            tracing::warn!(
                "other hosts get only /healthz and /readyz from {address}: to let them read \
                 /metrics, set a token with --http-token-file or {TOKEN_VARIABLE}"
            );
        }
        Ok(Self { listener, token })
    }

    pub async fn serve(self, state: Arc<State>) -> io::Result<()> {
        self.listener.set_nonblocking(true)?;
        let private = is_loopback(self.listener.local_addr()?);
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let routes = routes(state, self.token);
        let (mut tasks, mut open) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            let (stream, peer) = session::accept(|| listener.accept()).await;
            let local = stream.local_addr().is_ok_and(|own| is_this_host(peer.ip(), own.ip()));
            let routes = routes.clone().layer(Extension(IsLocal(private || local)));
            while tasks.try_join_next().is_some() {}
            open.retain(|connection| !connection.is_finished());
            if open.len() == CONNECTIONS_MAX {
                open.pop_front().inspect(AbortHandle::abort);
            }
            let connection = (http1::Builder::new().max_buf_size(REQUEST_HEAD_BYTES_MAX))
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
            open.push_back(tasks.spawn(connection));
            // Lets the closed one go, and a burst of connections delay no client.
            tokio::task::yield_now().await;
        }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Not every loopback address: a service mesh relays other hosts' requests from 127.0.0.6.
fn is_this_host(peer: IpAddr, own: IpAddr) -> bool {
    peer == own || peer.to_canonical() == Ipv4Addr::LOCALHOST
}

fn routes(state: Arc<State>, token: Option<Token>) -> Router {
    let metrics = move || async move {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics::render(&status::report(&state)))
    };
    Router::new()
        .route("/metrics", get(metrics))
        .layer(middleware::from_fn_with_state(token, guard))
        // The thread that answers these serves the clients too, and has the start of its pool.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get("ok\n"))
}

/// A token binds local callers too, since a proxy on this host would pass for one.
async fn guard(
    extract::State(token): extract::State<Option<Token>>,
    Extension(IsLocal(local)): Extension<IsLocal>,
    request: extract::Request,
    next: middleware::Next,
) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match token {
        Some(token) if !header.is_some_and(|header| token.is_borne_by(header)) => {
            let text = "send the daemon's token as `Authorization: Bearer TOKEN`\n";
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], text).into_response()
        }
        None if !local => {
            let text = "other hosts need a token: start the daemon with --http-token-file\n";
            (StatusCode::FORBIDDEN, text).into_response()
        }
        _ => next.run(request).await,
    }
}
