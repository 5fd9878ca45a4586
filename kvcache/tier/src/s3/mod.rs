//! S3, and stores that speak its protocol.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use kvcache_core::ByteSize;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    BackoffConfig, Error, GetOptions, GetResult, ObjectStore, ObjectStoreExt, PutMode, Result,
    RetryConfig,
};

use crate::packed::PackedTier;
use crate::packed::store::{Chunks, IfTaken, PackStore, Tuning};
use crate::remote::store::{PROBE_VALUE, Store, StoreResult, describe, probe_name};
use crate::remote::{Address, AddressError, Settings};
use crate::tier::Eviction;

const LIST_AND_DELETE: &str = "s3:ListBucket and s3:DeleteObject";
const RETRIES: usize = 6;
const FIRST_RETRY_WAIT: Duration = Duration::from_millis(5);
const RETRY_WAIT_MAX: Duration = Duration::from_millis(80);

pub fn create(settings: &Settings, buffers: ByteSize) -> Result<PackedTier<S3>, AddressError> {
    PackedTier::start(settings, buffers, || S3::new(&settings.address).map_err(describe))
}

pub struct S3 {
    bucket: AmazonS3,
    prefix: Path,
    /// Whether the store takes `If-None-Match` on a write, as far as is known.
    has_conditions: AtomicBool,
}

impl S3 {
    fn new(address: &Address) -> Result<Self> {
        use AmazonS3ConfigKey::{
            AccessKeyId, ContainerCredentialsFullUri, ContainerCredentialsRelativeUri, Endpoint,
            S3Endpoint, WebIdentityTokenFile,
        };
        // Each HTTP request is retried separately, since a busy bucket throttles some of a search's
        // many requests.
        let backoff = BackoffConfig {
            init_backoff: FIRST_RETRY_WAIT,
            max_backoff: RETRY_WAIT_MAX,
            base: 2.0,
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(address.0.host_str().unwrap_or_default())
            .with_retry(RetryConfig { max_retries: RETRIES, backoff, ..RetryConfig::default() });
        if let Some(region) = address.option("region") {
            builder = builder.with_region(region);
        }
        if let Some(endpoint) = address.option("endpoint") {
            builder = builder.with_config(S3Endpoint, endpoint);
        }
        if let (key, Some(secret)) = address.credentials() {
            builder = builder.with_access_key_id(key).with_secret_access_key(secret);
        }
        let setting = |key| builder.get_config_value(&key);
        if let Some(endpoint) = setting(S3Endpoint).or(setting(Endpoint)) {
            let sources = [
                AccessKeyId,
                WebIdentityTokenFile,
                ContainerCredentialsFullUri,
                ContainerCredentialsRelativeUri,
            ];
            // Without credentials the client would ask EC2's metadata service, whose keys are
            // useless for a store outside AWS.
            let is_anonymous = sources.into_iter().all(|key| setting(key).is_none())
                && !endpoint.contains(".amazonaws.com");
            builder = builder.with_skip_signature(is_anonymous);
            builder = builder.with_allow_http(endpoint.starts_with("http://"));
        }
        let prefix = Path::from_url_path(address.0.path())?;
        Ok(Self { bucket: builder.build()?, prefix, has_conditions: true.into() })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    async fn has(&self, name: &str) -> Result<bool> {
        match self.bucket.head(&self.path(name)).await {
            // The reply to a HEAD has no body, so a denial may just mean that the object is absent.
            // Bad credentials show up in the probe's GET.
            Err(Error::PermissionDenied { .. }) => Ok(false),
            head => Ok(found(head)?.is_some()),
        }
    }

    async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<GetResult>> {
        match self.bucket.get_opts(&self.path(name), GetOptions::new().with_range(range)).await {
            // Without `s3:ListBucket`, this is how S3 reports a missing object.
            Err(error) if is_access_denied(&error) => Ok(None),
            object => found(object),
        }
    }

    async fn put(&self, name: &str, parts: &[Bytes], mode: PutMode) -> Result<bool> {
        let payload = parts.iter().cloned().collect();
        match self.bucket.put_opts(&self.path(name), payload, mode.into()).await {
            Err(Error::AlreadyExists { .. }) => Ok(false),
            result => result.map(|_| true),
        }
    }
}

#[async_trait]
impl Store for S3 {
    async fn remove(&self, name: &str) -> StoreResult<()> {
        found(self.bucket.delete(&self.path(name)).await).map(drop).map_err(describe)
    }

    async fn remove_all(&self, prefix: &str) -> StoreResult<u64> {
        let listed = self.bucket.list(Some(&self.path(prefix))).map_ok(|object| object.location);
        let removed = self.bucket.delete_stream(listed.boxed());
        let count = removed.try_fold(0, async |count, _| Ok(count + 1)).await;
        count.map_err(needing(LIST_AND_DELETE))
    }

    async fn probe_reads(&self) -> StoreResult<()> {
        self.get_single(&probe_name(0), PROBE_VALUE.len() as u64).await.map(drop)
    }

    async fn probe_writes(&self) -> StoreResult<()> {
        self.create(&probe_name(0), &[PROBE_VALUE.into()], IfTaken::Replace).await?;
        // "Access denied" can mean absent, so only an object that is there tests the right to read.
        match self.get_single(&probe_name(0), PROBE_VALUE.len() as u64).await? {
            Some(_) => Ok(()),
            None => Err("it needs s3:GetObject, since it cannot read what it has written".into()),
        }
    }
}

#[async_trait]
impl PackStore for S3 {
    const TUNING: Tuning = Tuning {
        default_connections: 32,
        eviction: Eviction::ByAge,
        // A search samples only some packs, and another host may still be uploading one in between.
        absent_retry_waits: &[Duration::from_millis(50), Duration::from_millis(250)],
    };

    async fn open(&self, name: &str, range: Range<u64>) -> StoreResult<Option<Chunks>> {
        match self.get(name, Some(range)).await {
            Ok(object) => Ok(object.map(|object| object.into_stream().map_err(describe).boxed())),
            // The object ends before the range starts.
            Err(error) if has_status(&error, "416") => Ok(Some(stream::empty().boxed())),
            Err(error) => Err(describe(error)),
        }
    }

    async fn create(&self, name: &str, parts: &[Bytes], taken: IfTaken) -> StoreResult<bool> {
        let is_conditional = taken == IfTaken::Keep && self.has_conditions.load(Ordering::Relaxed);
        if is_conditional {
            match self.put(name, parts, PutMode::Create).await {
                Err(Error::NotImplemented { .. }) => {}
                Err(error) if lacks_conditions(&error) => {}
                result => return result.map_err(needing("s3:PutObject")),
            }
        }
        // Without the condition the last of two simultaneous packs wins, which costs only hits.
        self.put(name, parts, PutMode::Overwrite).await.map_err(needing("s3:PutObject"))?;
        self.has_conditions.fetch_and(!is_conditional, Ordering::Relaxed);
        Ok(true)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, StoreResult<String>> {
        let depth = self.prefix.parts().count();
        let name = move |path: Path| Path::from_iter(path.parts().skip(depth)).to_string();
        let objects = self.bucket.list(Some(&self.path(prefix)));
        objects
            .map_ok(move |object| name(object.location))
            .map_err(needing(LIST_AND_DELETE))
            .boxed()
    }

    /// An object of the wrong size is not downloaded, and comes back empty.
    async fn get_single(&self, name: &str, len: u64) -> StoreResult<Option<Bytes>> {
        match self.get(name, None).await.map_err(describe)? {
            Some(object) if object.meta.size == len => {
                object.bytes().await.map(Some).map_err(describe)
            }
            Some(_) => Ok(Some(Bytes::new())),
            None => Ok(None),
        }
    }

    async fn have_singles(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        try_join_all(Vec::from_iter(names.iter().map(|name| self.has(name))))
            .await
            .map_err(describe)
    }
}

fn lacks_conditions(error: &Error) -> bool {
    let has_code = |code| error.to_string().contains(&format!("<Code>{code}</Code>"));
    has_status(error, "501")
        || ["NotImplemented", "InvalidArgument", "InvalidRequest"].into_iter().any(has_code)
}

/// The library gives the status of most failures only in its message.
fn has_status(error: &Error, status: &str) -> bool {
    error.to_string().contains(&format!("status code: {status}"))
}

/// Names the rights that are missing, since S3's own message does not.
fn needing(rights: &str) -> impl Fn(Error) -> String {
    move |error| match is_access_denied(&error) {
        true => format!("it needs {rights}: {}", describe(error)),
        false => describe(error),
    }
}

/// Whether the credentials are valid but lack a right.
fn is_access_denied(error: &Error) -> bool {
    matches!(error, Error::PermissionDenied { .. })
        && error.to_string().contains("<Code>AccessDenied</Code>")
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}
