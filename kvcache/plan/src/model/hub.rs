//! Finds a model's `config.json`: on disk, in the Hugging Face cache, or on the hub.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use kvcache_core::ByteSize;
use ureq::tls::{RootCerts, TlsConfig};

use crate::text;

const CONFIG: &str = "config.json";
const CONFIG_MAX: ByteSize = ByteSize(16 << 20);
const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) fn read_config(model: &str) -> anyhow::Result<String> {
    let path = Path::new(model);
    if path.is_dir() {
        return text::read(&path.join(CONFIG), CONFIG_MAX);
    }
    if path.exists() || !is_hub_id(model) {
        return text::read(path, CONFIG_MAX);
    }
    match cached(model) {
        Some(file) => text::read(&file, CONFIG_MAX),
        None => download(model)
            .with_context(|| format!("{model:?} is not a file, and cannot be had from the hub")),
    }
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.splitn(2, '/').all(is_name) && !model.to_lowercase().ends_with(".json")
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn hub_home() -> Option<PathBuf> {
    let cache =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or(Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache()?.join("huggingface")))
}

fn cached(model: &str) -> Option<PathBuf> {
    let cache =
        variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(hub_home()?.join("hub")))?;
    let repository = cache.join(format!("models--{}", model.replace('/', "--")));
    let commit = std::fs::read_to_string(repository.join("refs/main")).ok()?;
    Some(repository.join("snapshots").join(commit.trim()).join(CONFIG)).filter(|file| file.exists())
}

fn download(model: &str) -> anyhow::Result<String> {
    let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ensure!(!["1", "true", "yes", "on"].contains(&&*offline), "HF_HUB_OFFLINE is set");
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    #[expect(deprecated, reason = "the provider that replaces ring takes minutes to compile")]
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    let agent = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(TIMEOUT))
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost);
    let url = format!("{}/{model}/resolve/main/{CONFIG}", endpoint.trim_end_matches('/'));
    let mut request = agent.build().new_agent().get(url);
    let saved_token = || std::fs::read_to_string(hub_home()?.join("token")).ok();
    if let Some(token) = variable("HF_TOKEN").or_else(saved_token) {
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    match request.call() {
        Ok(mut reply) => Ok(reply.body_mut().with_config().limit(CONFIG_MAX.0).read_to_string()?),
        Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
            bail!("status {status}: check the name, and set HF_TOKEN if the model is gated")
        }
        Err(error) => Err(error.into()),
    }
}
