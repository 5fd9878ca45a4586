//! The live page. Its files are in the binary, and its script draws `/status.json`.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::IntoResponse;
use axum::routing::get;
use kvcache_proto::v1::StatusResponse;

/// Only these files run, and no string can become markup, whatever a client calls its model.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/page.js", SCRIPT, include_str!("page.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/figures.js", SCRIPT, include_str!("figures.js")),
    ("/format.js", SCRIPT, include_str!("format.js")),
    ("/restarts.js", SCRIPT, include_str!("restarts.js")),
    ("/shares.js", SCRIPT, include_str!("shares.js")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

pub(crate) fn routes(
    status: impl Fn() -> StatusResponse + Clone + Send + Sync + 'static,
) -> Router {
    let json = move || async move {
        reply("application/json", serde_json::to_string(&status()).unwrap_or_default())
    };
    FILES.into_iter().fold(Router::new().route("/status.json", get(json)), |routes, file| {
        let (path, kind, text) = file;
        routes.route(path, get(move || async move { reply(kind, text) }))
    })
}

fn reply(kind: &'static str, body: impl IntoResponse) -> impl IntoResponse {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, body)
}
