//! Chooses the model from those that a server lists.

use anyhow::{Context, ensure};
use serde::Deserialize;

use super::http::{Http, NotFound};
use crate::output::shortened;

const NAMES_SHOWN: usize = 10;

#[derive(Debug, Default)]
pub struct Model {
    pub name: String,
    /// The other names under which the server has the same weights.
    pub aliases: Vec<String>,
    /// The most tokens that a request may have, if the server says.
    pub context: Option<u64>,
    pub is_adapter: bool,
}

#[derive(Default, Deserialize)]
struct Listing {
    data: Vec<Entry>,
}

/// Of these fields, only `id` is in OpenAI's API.
#[derive(Deserialize)]
struct Entry {
    id: String,
    root: Option<String>,
    parent: Option<String>,
    max_model_len: Option<u64>,
}

impl Entry {
    fn weights(&self) -> &str {
        self.root.as_deref().unwrap_or(&self.id)
    }
}

pub fn choose(http: &Http, wanted: Option<&str>) -> anyhow::Result<Model> {
    let Listing { data: entries } = match http.get("/v1/models") {
        // A gateway may serve models that it does not list.
        Err(error) if wanted.is_some() && error.is::<NotFound>() => Listing::default(),
        reply => reply?.json()?,
    };
    let name = wanted.map_or_else(|| only_model(http, &entries), Ok)?;
    let named = |name: &str| entries.iter().find(|entry| entry.id == name);
    let Some(entry) = named(name) else {
        return Ok(Model { name: name.into(), ..Model::default() });
    };
    let same =
        entries.iter().filter(|other| other.weights() == entry.weights() && other.id != name);
    let parent = entry.parent.as_deref().and_then(named);
    Ok(Model {
        name: name.into(),
        aliases: same.map(|other| other.id.clone()).collect(),
        context: entry.max_model_len.or_else(|| parent?.max_model_len),
        is_adapter: entry.parent.is_some(),
    })
}

fn only_model<'a>(http: &Http, entries: &'a [Entry]) -> anyhow::Result<&'a str> {
    let models: Vec<_> = entries.iter().filter(|entry| entry.parent.is_none()).collect();
    let first =
        models.first().with_context(|| format!("{} lists no model: give --model", http.base))?;
    let names: Vec<_> = models.iter().take(NAMES_SHOWN).map(|model| shortened(&model.id)).collect();
    ensure!(
        models.iter().all(|model| model.weights() == first.weights()),
        "{} has several models, such as {}: choose one with --model",
        http.base,
        names.join(", ")
    );
    Ok(&first.id)
}
