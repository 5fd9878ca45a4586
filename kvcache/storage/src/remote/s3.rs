//! S3, and stores that speak its protocol.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{BackoffConfig, Error, ObjectStore, ObjectStoreExt, Result, RetryConfig};

use super::address::Address;

const RETRIES: usize = 6;
const FIRST_RETRY_WAIT: Duration = Duration::from_millis(5);
const RETRY_WAIT_MAX: Duration = Duration::from_millis(80);

pub struct S3 {
    bucket: AmazonS3,
    prefix: Path,
}

impl S3 {
    pub fn new(address: &Address) -> Result<Self> {
        use AmazonS3ConfigKey::{
            AccessKeyId, ContainerCredentialsFullUri, ContainerCredentialsRelativeUri, Endpoint,
            S3Endpoint, WebIdentityTokenFile,
        };
        // Each request by itself, since a busy bucket turns some away and a search makes many.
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
            // It would otherwise ask EC2's metadata service, for keys that this store cannot know.
            let is_anonymous = sources.into_iter().all(|key| setting(key).is_none())
                && !endpoint.contains(".amazonaws.com");
            builder = builder.with_skip_signature(is_anonymous);
            builder = builder.with_allow_http(endpoint.starts_with("http://"));
        }
        Ok(Self { bucket: builder.build()?, prefix: Path::from_url_path(address.0.path())? })
    }

    /// Without `s3:ListBucket` a missing object is "access denied", so that counts as absent.
    /// An object that does not have `len` bytes is not downloaded, and comes back empty.
    pub async fn get(&self, name: &str, len: u64) -> Result<Option<Bytes>> {
        let object = match self.bucket.get(&self.path(name)).await {
            Err(error) if is_access_denied(&error) => None,
            object => found(object)?,
        };
        match object {
            Some(object) if object.meta.size == len => object.bytes().await.map(Some),
            Some(_) => Ok(Some(Bytes::new())),
            None => Ok(None),
        }
    }

    pub async fn put(&self, name: &str, value: Bytes) -> Result<()> {
        self.bucket.put(&self.path(name), value.into()).await.map(drop)
    }

    pub async fn exist(&self, names: &[String]) -> Result<Vec<bool>> {
        let paths: Vec<_> = names.iter().map(|name| self.path(name)).collect();
        let mut heads = Vec::new();
        for path in &paths {
            heads.push(async move {
                match self.bucket.head(path).await {
                    // Its reply has no body to say why. A GET tells of keys that are wrong.
                    Err(Error::PermissionDenied { .. }) => Ok(false),
                    head => Ok(found(head)?.is_some()),
                }
            });
        }
        try_join_all(heads).await
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        found(self.bucket.delete(&self.path(name)).await).map(drop)
    }

    pub async fn remove_all(&self, prefix: &str) -> Result<u64> {
        let listed = self.bucket.list(Some(&self.path(prefix))).map_ok(|object| object.location);
        let (mut removed, mut count) = (self.bucket.delete_stream(listed.boxed()), 0);
        while removed.try_next().await?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }
}

/// The keys are good, and lack a right.
pub fn is_access_denied(error: &Error) -> bool {
    matches!(error, Error::PermissionDenied { .. })
        && error.to_string().contains("<Code>AccessDenied</Code>")
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}
