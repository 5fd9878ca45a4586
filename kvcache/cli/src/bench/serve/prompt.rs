//! Describes prompts briefly, and writes their text only when they are sent.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::endpoint::Message;

/// Most tokenizers have one token for each of these.
const WORDS: [&str; 64] = [
    "time", "year", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye",
    "place", "work", "week", "case", "point", "home", "water", "room", "area", "money", "story",
    "fact", "month", "book", "job", "word", "side", "kind", "head", "house", "power", "hour",
    "game", "line", "end", "law", "car", "city", "name", "team", "idea", "body", "back", "face",
    "level", "door", "art", "party", "light", "air", "force", "road", "field", "plan", "table",
    "river", "paper", "music", "food", "tree", "town", "map", "window",
];
/// These words give 96 random bits, so that no two runs have the same start.
const OPENING_WORDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    User,
    Assistant,
}

/// Random words. Passages with the same id start with the same words.
#[derive(Clone, Copy, Debug)]
pub struct Passage {
    pub role: Role,
    pub id: u64,
    pub tokens: u64,
}

impl Passage {
    pub fn fresh(role: Role, tokens: u64) -> Self {
        Self { role, id: rand::random(), tokens }
    }
}

/// Writes prompts for one server.
pub struct Writer {
    /// Two servers may share a cache, so each gets other words.
    seed: u64,
    pub tokens_per_word: f64,
}

impl Writer {
    pub fn new() -> Self {
        Self { seed: rand::random(), tokens_per_word: 1.0 }
    }

    /// Consecutive passages of one role make one message.
    pub fn messages(&self, passages: &[Passage]) -> Vec<Message> {
        let message = |(index, run): (usize, &[Passage])| {
            let least = |at| if (index, at) == (0, 0) { OPENING_WORDS } else { 1 };
            let texts = run.iter().enumerate().map(|(at, passage)| self.text(passage, least(at)));
            let text = texts.collect::<Vec<_>>().join("\n\n");
            match run[0].role {
                Role::User => Message::user(text),
                Role::Assistant => Message::assistant(text),
            }
        };
        passages.chunk_by(|a, b| a.role == b.role).enumerate().map(message).collect()
    }

    fn text(&self, passage: &Passage, words_min: usize) -> String {
        let mut random = StdRng::seed_from_u64(self.seed ^ passage.id);
        let words = ((passage.tokens as f64 / self.tokens_per_word) as usize).max(words_min);
        let words = (0..words).map(|_| WORDS[random.random_range(0..WORDS.len())]);
        words.collect::<Vec<_>>().join(" ")
    }
}
