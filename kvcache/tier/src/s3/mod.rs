//! S3, and stores that speak its protocol.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{BackoffConfig, Error, ObjectStore, ObjectStoreExt, Result, RetryConfig};

use crate::remote::store::{PROBE_VALUE, Store, StoreResult, Tuning, describe, probe_name};
use crate::remote::{Address, AddressError, RemoteTier, Settings};
use crate::tier::Eviction;

const TUNING: Tuning = Tuning {
    default_connections: 32,
    pipeline_max: 1,
    keys_per_query: 16,
    eviction: Eviction::ByAge,
    // A search samples only some blocks, and another host may still be uploading one in between.
    absent_retry_waits: &[Duration::from_millis(50), Duration::from_millis(250)],
};
const RETRIES: usize = 6;
const FIRST_RETRY_WAIT: Duration = Duration::from_millis(5);
const RETRY_WAIT_MAX: Duration = Duration::from_millis(80);

pub fn create(settings: &Settings) -> Result<RemoteTier, AddressError> {
    RemoteTier::start(settings, TUNING, |_| S3::new(&settings.address).map_err(describe))
}

struct S3 {
    bucket: AmazonS3,
    prefix: Path,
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
        Ok(Self { bucket: builder.build()?, prefix: Path::from_url_path(address.0.path())? })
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
}

#[async_trait]
impl Store for S3 {
    /// An object of the wrong size is not downloaded, and comes back empty.
    async fn get(&self, name: &str, len: u64) -> StoreResult<Option<Bytes>> {
        let object = match self.bucket.get(&self.path(name)).await {
            // Without `s3:ListBucket`, this is how S3 reports a missing object.
            Err(error) if is_access_denied(&error) => None,
            object => found(object).map_err(describe)?,
        };
        match object {
            Some(object) if object.meta.size == len => {
                object.bytes().await.map(Some).map_err(describe)
            }
            Some(_) => Ok(Some(Bytes::new())),
            None => Ok(None),
        }
    }

    async fn put(&self, name: &str, value: Bytes) -> StoreResult<()> {
        let result = self.bucket.put(&self.path(name), value.into()).await;
        result.map(drop).map_err(needing("s3:PutObject"))
    }

    async fn exist(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        try_join_all(Vec::from_iter(names.iter().map(|name| self.has(name))))
            .await
            .map_err(describe)
    }

    async fn remove(&self, name: &str) -> StoreResult<()> {
        found(self.bucket.delete(&self.path(name)).await).map(drop).map_err(describe)
    }

    async fn remove_all(&self, prefix: &str) -> StoreResult<u64> {
        let listed = self.bucket.list(Some(&self.path(prefix))).map_ok(|object| object.location);
        let removed = self.bucket.delete_stream(listed.boxed());
        let count = removed.try_fold(0, async |count, _| Ok(count + 1)).await;
        count.map_err(needing("s3:ListBucket and s3:DeleteObject"))
    }

    async fn probe_writes(&self) -> StoreResult<()> {
        self.put(&probe_name(0), PROBE_VALUE.into()).await?;
        // "Access denied" can mean absent, so only an object that is there tests the right to read.
        match self.get(&probe_name(0), PROBE_VALUE.len() as u64).await? {
            Some(_) => Ok(()),
            None => Err("it needs s3:GetObject, since it cannot read what it has written".into()),
        }
    }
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
