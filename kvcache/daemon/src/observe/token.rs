//! The secret that guards the HTTP listener.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;
use std::{env, fmt};

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

pub const TOKEN_VARIABLE: &str = "KVCACHE_HTTP_TOKEN";

const LENGTHS: RangeInclusive<usize> = 16..=4096;

/// Only the token's digest is kept, so neither a log nor a comparison's timing can reveal it.
#[derive(Clone)]
pub(crate) struct Token([u8; 32]);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

impl Token {
    /// Reads the token from `file`, or else from the environment. No error includes any of it.
    pub fn find(file: Option<&Path>) -> Result<Option<Self>, crate::Error> {
        let (source, bytes) = match (file, env::var_os(TOKEN_VARIABLE)) {
            (Some(file), _) => (file.display().to_string(), read(file)),
            (None, Some(value)) => (TOKEN_VARIABLE.into(), Ok(value.into_encoded_bytes())),
            (None, None) => return Ok(None),
        };
        let token = bytes.and_then(|bytes| Self::parse(&bytes));
        token.map(Some).map_err(|error| crate::Error::Token(source, error))
    }

    pub fn from_digest(digest: [u8; 32]) -> Self {
        Self(digest)
    }

    pub fn digest(&self) -> [u8; 32] {
        self.0
    }

    /// `header` is the value of `Authorization`. In the Basic scheme, the token is the password.
    pub fn is_borne_by(&self, header: &str) -> bool {
        let is_own = |token: &[u8]| Sha256::digest(token.trim_ascii()) == self.0;
        let (scheme, rest) = header.split_once(' ').unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "bearer" => is_own(rest.as_bytes()),
            "basic" => (BASE64_STANDARD.decode(rest.trim()))
                .is_ok_and(|pair| pair.splitn(2, |&byte| byte == b':').nth(1).is_some_and(is_own)),
            _ => false,
        }
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let token = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
        if !LENGTHS.contains(&token.len()) {
            let (least, most) = LENGTHS.into_inner();
            Err(io::Error::other(format!("it must have {least} to {most} characters")))
        } else if !token.iter().all(u8::is_ascii_graphic) {
            Err(io::Error::other("it must be one word of printable ASCII"))
        } else {
            Ok(Self(Sha256::digest(token).into()))
        }
    }
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(4 * *LENGTHS.end() as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
