//! Which of a block's two names to ask a key-value store for.
//!
//! A compressed value has a name of its own, since a release that cannot read it would delete it as
//! damaged. Asking for both names would slow every lookup, so a daemon that writes such values also
//! writes a marker for their namespace, and lookups ask for both only where they have found one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvcache_core::{Key, NAMESPACES_MAX};
use parking_lot::Mutex;

use super::value;

const COMPRESSED_SUFFIX: &str = ".z";
const MARKER: &str = "compressed";
pub const MARKER_VALUE: &[u8] = b"1";

/// What this daemon has seen of each namespace. Forgetting it costs only an extra request.
#[derive(Default)]
pub struct KnownNames(Mutex<HashMap<Key, Arc<Names>>>);

#[derive(Default)]
pub struct Names {
    digest: Key,
    has_compressed: AtomicBool,
    was_last_read_compressed: AtomicBool,
}

/// The names that tell which of some blocks the store has.
pub struct Question {
    pub names: Vec<String>,
    names_per_key: usize,
}

impl KnownNames {
    pub fn of(&self, digest: &Key) -> Arc<Names> {
        let mut known = self.0.lock();
        if known.len() > NAMESPACES_MAX {
            known.clear();
        }
        let new = || Arc::new(Names { digest: *digest, ..Names::default() });
        Arc::clone(known.entry(*digest).or_insert_with(new))
    }
}

pub fn is_marker(name: &str) -> bool {
    name.ends_with(MARKER)
}

impl Names {
    pub fn block(&self, key: &Key, is_compressed: bool) -> String {
        value::name(&self.digest, key) + if is_compressed { COMPRESSED_SUFFIX } else { "" }
    }

    pub fn marker(&self) -> String {
        value::prefix(&self.digest) + MARKER
    }

    /// The marker comes last, so that a touch leaves it more recent than any block.
    pub fn question(&self, keys: &[Key]) -> Question {
        let forms: &[bool] =
            if self.has_compressed.load(Ordering::Relaxed) { &[false, true] } else { &[false] };
        let blocks = keys.iter().flat_map(|key| forms.iter().map(|&form| self.block(key, form)));
        Question { names: blocks.chain([self.marker()]).collect(), names_per_key: forms.len() }
    }

    /// Says for each key whether the store has it. Returns `None` if it must be asked again, since
    /// the answers reveal compressed values that the question left out.
    pub fn interpret(&self, question: &Question, answers: &[bool]) -> Option<Vec<bool>> {
        let (&has_marker, blocks) = answers.split_last()?;
        let by_key = blocks.chunks(question.names_per_key);
        let has_compressed = has_marker || by_key.clone().any(|own| own.get(1) == Some(&true));
        self.has_compressed.store(has_compressed, Ordering::Relaxed);
        let found: Vec<_> = by_key.map(|own| own.contains(&true)).collect();
        let is_incomplete = has_marker && question.names_per_key == 1 && found.contains(&false);
        (!is_incomplete).then_some(found)
    }

    /// Whether to try the compressed name, for the first attempt at a read and for the second.
    pub fn read_order(&self) -> [bool; 2] {
        let first = self.was_last_read_compressed.load(Ordering::Relaxed);
        [first, !first]
    }

    pub fn note_read(&self, is_compressed: bool) {
        self.was_last_read_compressed.store(is_compressed, Ordering::Relaxed);
    }
}
