//! One interface to each kind of store. An error is the store's own text, which may hold secrets.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;

use super::address::Address;
use super::nodes::Nodes;
use super::s3::{self, S3};
use super::valkey::Valkey;

pub enum Store {
    Valkey(Box<Valkey>),
    S3(S3),
}

/// With its causes, which is where an HTTP client says what happened.
fn text(error: impl Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        if !text.contains(&cause.to_string()) {
            text += &format!(": {cause}");
        }
    }
    text
}

/// Names the right that was lacking, which S3 does not.
fn needing(rights: &str) -> impl Fn(object_store::Error) -> String {
    move |error| match s3::is_access_denied(&error) {
        true => format!("it needs {rights}: {}", text(error)),
        false => text(error),
    }
}

/// A server that is asked for another node's key is part of a cluster that would not say so.
fn valkey_text(error: redis::RedisError) -> String {
    match text(error) {
        text if text.to_uppercase().contains("MOVED") => format!("it needs CLUSTER SLOTS: {text}"),
        text => text,
    }
}

impl Store {
    /// It connects when it is first used.
    pub fn new(address: &Address, nodes: Arc<Nodes>, connections: usize) -> Result<Self, String> {
        if address.is_s3() {
            S3::new(address).map(Self::S3).map_err(text)
        } else {
            Valkey::new(address, nodes, connections)
                .map(|store| Self::Valkey(store.into()))
                .map_err(text)
        }
    }

    /// `len` is what the value should have.
    pub async fn get(&self, name: &str, len: u64) -> Result<Option<Bytes>, String> {
        match self {
            Self::Valkey(store) => Ok(store.get(name).await.map_err(text)?.map(Bytes::from)),
            Self::S3(store) => store.get(name, len).await.map_err(text),
        }
    }

    pub async fn put(&self, name: &str, value: Bytes) -> Result<(), String> {
        match self {
            Self::Valkey(store) => store.put(name, &value).await.map_err(text),
            Self::S3(store) => store.put(name, value).await.map_err(needing("s3:PutObject")),
        }
    }

    /// With `is_use`, a store that evicts by last use counts this as one.
    pub async fn exist(&self, names: &[String], is_use: bool) -> Result<Vec<bool>, String> {
        let found = match self {
            Self::Valkey(store) if is_use => store.touch(names).await.map_err(valkey_text)?,
            Self::Valkey(store) => store.exist(names).await.map_err(valkey_text)?,
            Self::S3(store) => store.exist(names).await.map_err(text)?,
        };
        if found.len() == names.len() { Ok(found) } else { Err("an answer was cut short".into()) }
    }

    pub async fn remove(&self, name: &str) -> Result<(), String> {
        match self {
            Self::Valkey(store) => store.remove(name).await.map_err(text),
            Self::S3(store) => store.remove(name).await.map_err(text),
        }
    }

    pub async fn remove_all(&self, prefix: &str) -> Result<u64, String> {
        match self {
            Self::Valkey(store) => store.remove_all(prefix).await.map_err(text),
            Self::S3(store) => {
                store.remove_all(prefix).await.map_err(needing("s3:ListBucket and s3:DeleteObject"))
            }
        }
    }
}
