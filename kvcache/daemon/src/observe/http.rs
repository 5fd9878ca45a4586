//! The HTTP listener: health and readiness for anyone, and the rest for those who may see it.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, extract, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::task::{AbortHandle, JoinSet};

use super::token::{TOKEN_VARIABLE, Token};
use super::{metrics, page, status};
use crate::error::Error;
use crate::sockets;
use crate::state::State;

/// Past this limit the oldest connection is closed, so that idle ones can neither use up the
/// daemon's descriptors nor lock out a health check.
const CONNECTIONS_MAX: usize = 128;
const REQUEST_HEAD_BYTES_MAX: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Http {
    listener: TcpListener,
    token: Option<Token>,
}

/// The facts that decide whether a connection may read the page and the metrics.
#[derive(Clone)]
struct Access {
    token: Option<Token>,
    is_local: bool,
}

impl Http {
    pub fn bind(address: SocketAddr, token: Option<Token>) -> Result<Self, Error> {
        let failed = |error| Error::Http(address, error);
        let listener = TcpListener::bind(address).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        // Scripts that ask for port 0 read this line, so the address ends it.
        tracing::info!("the live page is at /, and metrics are at http://{address}/metrics");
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

    /// Goes on with the listener and the token of the daemon that this one takes over from.
    pub fn adopt(listener: TcpListener, token: Option<Token>) -> Self {
        Self { listener, token }
    }

    pub fn parts(&self) -> (&TcpListener, Option<&Token>) {
        (&self.listener, self.token.as_ref())
    }

    pub async fn serve(&self, state: Arc<State>) -> io::Result<()> {
        self.listener.set_nonblocking(true)?;
        let private = is_loopback(self.listener.local_addr()?);
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        let [for_others, for_this_host] = [false, true]
            .map(|is_local| routes(state.clone(), Access { token: self.token.clone(), is_local }));
        let (mut tasks, mut open) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            let (stream, peer) = sockets::accept(|| listener.accept()).await;
            let local = stream.local_addr().is_ok_and(|own| is_this_host(peer.ip(), own.ip()));
            let routes = if private || local { &for_this_host } else { &for_others }.clone();
            while tasks.try_join_next().is_some() {}
            open.retain(|connection| !connection.is_finished());
            if open.len() == CONNECTIONS_MAX {
                open.pop_front().inspect(AbortHandle::abort);
            }
            let connection = (http1::Builder::new().max_buf_size(REQUEST_HEAD_BYTES_MAX))
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
            open.push_back(tasks.spawn(connection));
            // Yielding lets the closed connection end, and keeps a burst from delaying clients.
            tokio::task::yield_now().await;
        }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Not every loopback address is local: a service mesh relays other hosts' requests from 127.0.0.6.
fn is_this_host(peer: IpAddr, own: IpAddr) -> bool {
    peer == own || peer.to_canonical() == Ipv4Addr::LOCALHOST
}

fn routes(state: Arc<State>, access: Access) -> Router {
    let status = move || status::report(&state);
    let page = page::routes(status.clone());
    let metrics = move || async move {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&status()))
    };
    page.route("/metrics", get(metrics))
        .layer(middleware::from_fn_with_state(access, guard))
        // Any answer proves health and readiness: this thread also serves the clients, and starts
        // only once there is a pool.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get("ok\n"))
}

/// Local callers need the token too, since a proxy on this host would pass for one.
async fn guard(
    extract::State(Access { token, is_local }): extract::State<Access>,
    request: extract::Request,
    next: middleware::Next,
) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    match token {
        Some(token) if !header.is_some_and(|header| token.is_borne_by(header)) => {
            // A browser asks its user for a password, but not for a bearer token. The page's polls
            // must not ask, since each would open a prompt of its own.
            let uri = request.uri();
            let is_unattended = uri.path() == "/metrics" || uri.query() == Some("no-prompt");
            let challenge = if is_unattended { "Bearer" } else { r#"Basic realm="kvcache""# };
            let text = "send the daemon's token as `Authorization: Bearer TOKEN`, or as the \
                        password of any user\n";
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, challenge)], text).into_response()
        }
        None if !is_local => {
            let text = "other hosts need a token: start the daemon with --http-token-file\n";
            (StatusCode::FORBIDDEN, text).into_response()
        }
        None if !request
            .headers()
            .get_all(HOST)
            .iter()
            .all(|host| is_own_name(host.as_bytes())) =>
        {
            let text = "ask for localhost or an IP address, or start the daemon with \
                        --http-token-file\n";
            (StatusCode::FORBIDDEN, text).into_response()
        }
        _ => next.run(request).await,
    }
}

/// Guards against DNS rebinding: a web site can point any other name at this host, and then read
/// the reply in a browser here.
fn is_own_name(host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || name.rsplit('.').next() == Some("localhost")
        || rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(name.as_bytes())
}
