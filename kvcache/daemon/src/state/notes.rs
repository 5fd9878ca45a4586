//! What engines have said of each namespace. It outlasts them, for the engines that come later.

use std::collections::BTreeMap;

use kvcache_core::{Key, NAMESPACES_MAX, Namespace};
use prost::Message;

#[derive(Clone, Message)]
pub(crate) struct Note {
    #[prost(bytes = "vec", tag = "1")]
    pub digest: Vec<u8>,
    /// The label that an engine last gave it. The disk keeps the label of its first block.
    #[prost(string)]
    pub model: String,
    /// What went into its digest, by name.
    #[prost(btree_map = "string, string")]
    pub settings: BTreeMap<String, String>,
    /// Zero if no engine has measured it.
    #[prost(double)]
    pub prefill_tokens_per_second: f64,
}

/// The note that was changed longest ago is first.
#[derive(Debug, Default)]
pub(crate) struct Notes(pub Vec<Note>);

impl Notes {
    pub fn get(&self, digest: &Key) -> Option<&Note> {
        self.0.iter().rfind(|note| note.digest == digest)
    }

    pub fn edit(&mut self, digest: &Key) -> &mut Note {
        let note = match self.0.iter().rposition(|note| note.digest == digest) {
            Some(place) => self.0.remove(place),
            None => Note { digest: digest.to_vec(), ..Note::default() },
        };
        if self.0.len() >= NAMESPACES_MAX {
            self.0.remove(0);
        }
        self.0.push_mut(note)
    }

    pub fn prefill_rate(&self, digest: &Key) -> f64 {
        self.get(digest).map_or(0.0, |note| note.prefill_tokens_per_second)
    }

    /// The namespace under its latest label.
    pub fn relabelled(&self, mut namespace: Namespace) -> Namespace {
        if let Some(note) = self.get(&namespace.digest).filter(|note| !note.model.is_empty()) {
            namespace.model = note.model.as_str().into();
        }
        namespace
    }
}
