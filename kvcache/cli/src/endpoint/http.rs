//! HTTP calls with an API key. No error from here contains that key.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::header::{AUTHORIZATION, HeaderValue};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

const KEY_VARIABLE: &str = "OPENAI_API_KEY";
const REPLY_BYTES_MAX: u64 = 256 << 20;
const ERROR_BYTES_MAX: u64 = 64 << 10;
const ERROR_CHARACTERS_SHOWN: usize = 300;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// vLLM closes a connection that has been idle for five seconds.
const IDLE_MAX: Duration = Duration::from_secs(4);

/// The server has no such route.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(String);

pub struct Http {
    /// The server's URL, without `/v1`.
    pub base: String,
    key: Option<String>,
    agent: Agent,
}

pub struct Reply {
    url: String,
    body: Body,
}

impl Http {
    pub fn new(url: &str, timeout: Duration) -> anyhow::Result<Self> {
        let key = env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().trim().to_owned());
        let key = key.filter(|key| !key.is_empty());
        let is_valid = key.iter().all(|key| key.is_ascii() && HeaderValue::from_str(key).is_ok());
        ensure!(is_valid, "{KEY_VARIABLE} has a character that an API key cannot have");
        #[expect(deprecated, reason = "ring is the provider that the rest of kvcache uses")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // A redirect could take the user's text to another host.
            .max_redirects(0)
            .max_idle_age(IDLE_MAX)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(timeout));
        Ok(Self { base: base_of(url)?, key, agent: config.build().new_agent() })
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Reply> {
        let url = format!("{}{path}", self.base);
        self.check(self.authorized(self.agent.get(&url)).call(), url)
    }

    pub fn post(&self, path: &str, body: &Value) -> anyhow::Result<Reply> {
        self.post_text(path, &body.to_string())
    }

    pub fn post_text(&self, path: &str, json: &str) -> anyhow::Result<Reply> {
        let url = format!("{}{path}", self.base);
        let request = self.authorized(self.agent.post(&url)).content_type("application/json");
        self.check(request.send(json), url)
    }

    /// Makes the server's error safe to print: short, on one line, and without the API key.
    pub fn quote_error(&self, body: &str) -> String {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let places = ["/error/message", "/error", "/message", "/detail"];
        let text = places.iter().find_map(|place| json.pointer(place)?.as_str()).unwrap_or(body);
        let text = self.key.as_ref().map_or(text.into(), |key| text.replace(key, "***"));
        text.trim().replace(char::is_control, " ").chars().take(ERROR_CHARACTERS_SHOWN).collect()
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) => request.header(AUTHORIZATION, format!("Bearer {key}")),
            None => request,
        }
    }

    fn check(
        &self,
        sent: Result<Response<Body>, ureq::Error>,
        url: String,
    ) -> anyhow::Result<Reply> {
        let response = sent.map_err(|error| match error {
            ureq::Error::Timeout(_) => anyhow!("{url} did not answer in time"),
            error => anyhow!("cannot reach {url}: {error}"),
        })?;
        let (status, body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(Reply { url, body });
        }
        let mut detail = Vec::new();
        let _ = body.into_reader().take(ERROR_BYTES_MAX).read_to_end(&mut detail);
        let detail = self.quote_error(&String::from_utf8_lossy(&detail));
        let message = format!("{url} answered {status}: {detail}");
        let message = message.trim_end_matches([':', ' ']);
        match status {
            StatusCode::NOT_FOUND => bail!(NotFound(message.into())),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!("{message}. Set {KEY_VARIABLE} to the server's API key")
            }
            _ => bail!("{message}"),
        }
    }
}

impl Reply {
    pub fn reader(self) -> impl BufRead {
        BufReader::new(self.body.into_with_config().limit(REPLY_BYTES_MAX).reader())
    }

    pub fn text(self) -> anyhow::Result<String> {
        let (url, mut text) = (self.url.clone(), String::new());
        self.reader().read_to_string(&mut text).with_context(|| format!("cannot read {url}"))?;
        Ok(text)
    }

    pub fn json<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        let url = self.url.clone();
        // The parser's own error may quote the reply, which may echo the key.
        serde_json::from_str(&self.text()?)
            .ok()
            .with_context(|| format!("{url} did not answer with the expected JSON"))
    }
}

/// Errors never quote the URL, since a mistaken one may hold a secret.
fn base_of(url: &str) -> anyhow::Result<String> {
    const HINT: &str = "--url must look like http://localhost:8000 or https://HOST/v1";
    let url = url.trim();
    ensure!(
        !url.contains(['@', '?', '#']),
        "--url must have no password or query: give an API key in {KEY_VARIABLE}"
    );
    let full = if url.contains("://") { url.into() } else { format!("http://{url}") };
    let uri: Uri = full.parse().ok().context(HINT)?;
    let (Some(scheme @ ("http" | "https")), Some(host)) = (uri.scheme_str(), uri.authority())
    else {
        bail!(HINT);
    };
    // A port that is no number would otherwise be taken for the scheme's default.
    let is_whole = uri.port_u16().is_some() || host.as_str() == host.host();
    ensure!(is_whole && !host.host().is_empty(), HINT);
    let path = uri.path().trim_end_matches('/');
    let routes = ["/v1", "/v1/chat/completions", "/v1/completions", "/v1/models"];
    let path = routes.iter().find_map(|route| path.strip_suffix(route)).unwrap_or(path);
    Ok(format!("{scheme}://{host}{path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_have_a_path_and_lack_its_scheme() {
        for url in ["h:1", " http://h:1/ ", "HTTP://h:1/v1/", "http://h:1/v1/chat/completions"] {
            assert_eq!(base_of(url).unwrap(), "http://h:1");
        }
        assert_eq!(base_of("https://[::1]/team/v1").unwrap(), "https://[::1]/team");
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for url in
            ["", ":1", "ftp://secret", "h:secret", "u:secret@h", "h/v1?key=secret", "a secret"]
        {
            let error = base_of(url).unwrap_err().to_string();
            assert!(error.starts_with("--url must") && !error.contains("secret"), "{error}");
        }
    }
}
