//! Finds the tokens that all later chat requests with a text will share.
//!
//! The template puts tokens after the text that a longer message would not have there, and the
//! text's last token may merge with what follows it. So the server tokenizes several requests that
//! go on in different ways, and only what they have in common counts.

use anyhow::{Context, ensure};

use crate::endpoint::{Endpoint, Message};

/// What a client may put after the text, once it has stripped the text's final white space.
const ENDINGS: [&str; 5] = ["", "\n", "\n\nWhat?", " 1", "s"];

#[derive(Clone, Copy)]
pub enum Text<'a> {
    System(&'a str),
    /// The start of the first user message, after a system prompt if there is one.
    Document {
        system: Option<&'a str>,
        text: &'a str,
    },
}

/// The start of a request: the shared tokens, and then one more, since an engine always computes
/// a prompt's last token.
pub struct SharedPrefix(Vec<u32>);

impl SharedPrefix {
    pub fn find(endpoint: &Endpoint, text: Text) -> anyhow::Result<Self> {
        let mut tokens = endpoint.tokenize(&messages(text, None))?;
        let mut shared = tokens.len().checked_sub(1).context("the server gave no tokens")?;
        if let Some(context) = endpoint.model.context {
            ensure!(
                (tokens.len() as u64) < context,
                "the prompt has {} tokens, and the model takes {context} with its reply",
                tokens.len()
            );
        }
        for ending in ENDINGS {
            let other = endpoint.tokenize(&messages(text, Some(ending)))?;
            shared = tokens[..shared].iter().zip(other).take_while(|(a, b)| **a == *b).count();
        }
        tokens.truncate(shared + 1);
        Ok(Self(tokens))
    }

    pub fn tokens(&self) -> &[u32] {
        &self.0[..self.0.len() - 1]
    }

    /// A prompt whose hit can end after `tokens`, and no later.
    pub fn prompt_for(&self, tokens: usize) -> &[u32] {
        &self.0[..=tokens]
    }
}

fn messages(text: Text, ending: Option<&str>) -> Vec<Message> {
    let ended =
        |text: &str| ending.map_or(text.into(), |ending| text.trim_end().to_owned() + ending);
    match text {
        // Many templates refuse a chat that has no user message.
        Text::System(text) => vec![Message::system(ended(text)), Message::user("Hi".into())],
        Text::Document { system, text } => {
            let system = system.map(|system| Message::system(system.into()));
            system.into_iter().chain([Message::user(ended(text))]).collect()
        }
    }
}
