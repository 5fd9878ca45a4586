//! The URL of a remote store. It may hold credentials, so nothing prints it as it was given.

use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fmt};

use percent_encoding::percent_decode_str;
use url::Url;

pub const PASSWORD_VARIABLE: &str = "KVCACHE_REMOTE_PASSWORD";
const SECRET_VARIABLES: [&str; 4] =
    [PASSWORD_VARIABLE, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const MESSAGE_CHARACTERS_MAX: usize = 400;

#[derive(Clone, PartialEq, Eq)]
pub struct Address(pub(crate) Url);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the remote URL {0}")]
pub struct AddressError(pub(super) String);

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        const ENCODE: &str = "percent-encode any /, ?, # or @ in a password";
        let refuse = |fault: &str| Err(AddressError(fault.into()));
        let url = match Url::parse(text.trim()) {
            Ok(url) => url,
            Err(url::ParseError::RelativeUrlWithoutBase) => return refuse(SCHEMES),
            Err(error) => return refuse(&format!("is malformed ({error}); {ENCODE}")),
        };
        if url.scheme() == "file" {
            return Self::of_folder(url, text);
        }
        let address = Self(url);
        let (url, is_s3) = (&address.0, address.is_s3());
        let known: &[&str] = if is_s3 { &["endpoint", "region"] } else { &[] };
        let database = url.path().trim_matches('/');
        if !is_s3 && !["valkey", "valkeys", "redis", "rediss"].contains(&url.scheme()) {
            refuse(SCHEMES)
        } else if url[url::Position::BeforePath..].contains('@') || url.fragment().is_some() {
            refuse(&format!("has an @ or a # after its host; {ENCODE}"))
        } else if url.host_str().is_none_or(str::is_empty) {
            refuse(if is_s3 { "names no bucket" } else { "names no host" })
        } else if is_s3 && url.port().is_some() {
            refuse("has a port after its bucket: write s3://BUCKET?endpoint=http://HOST:PORT")
        } else if url.query_pairs().any(|(name, _)| !known.contains(&&*name)) {
            refuse(if is_s3 {
                "may have only the options endpoint and region"
            } else {
                "takes no options"
            })
        } else if !is_s3 && !database.is_empty() && database.parse::<u16>().is_err() {
            refuse("has a path that is not a database's number")
        } else if address.option("endpoint").is_some_and(|endpoint| !is_endpoint(&endpoint)) {
            refuse("needs an endpoint such as https://HOST:PORT, without credentials")
        } else {
            Ok(address)
        }
    }
}

const SCHEMES: &str =
    "must start with valkey://, valkeys://, redis://, rediss://, s3:// or file://";

fn is_endpoint(text: &str) -> bool {
    !text.contains('@')
        && Url::parse(text).is_ok_and(|url| ["http", "https"].contains(&url.scheme()))
}

impl Address {
    pub fn is_s3(&self) -> bool {
        self.0.scheme() == "s3"
    }

    fn of_folder(url: Url, text: &str) -> Result<Self, AddressError> {
        // The parser would make a relative path absolute.
        let is_absolute = text.split_once(':').is_some_and(|(_, path)| path.starts_with('/'));
        let fault = if url.to_file_path().is_err() || !is_absolute {
            "needs three slashes before a folder's whole path, as in file:///mnt/shared"
        } else if url.query().is_some() || url.fragment().is_some() {
            "takes no options; percent-encode any ? or # in the path"
        } else if url.path() == "/" {
            "names no folder"
        } else {
            return Ok(Self(url));
        };
        Err(AddressError(fault.into()))
    }

    pub fn folder(&self) -> Option<PathBuf> {
        self.0.to_file_path().ok().filter(|_| self.0.scheme() == "file")
    }

    /// The URL with its credentials, to be passed only to another kvcache process.
    pub fn reveal(&self) -> &str {
        self.0.as_str()
    }

    pub(crate) fn option(&self, name: &str) -> Option<String> {
        self.0.query_pairs().find(|(own, _)| own == name).map(|(_, value)| value.into())
    }

    pub(crate) fn credentials(&self) -> (String, Option<String>) {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        (decode(self.0.username()), self.0.password().map(decode))
    }

    /// Makes a store's error one short line, without the credentials that a server may echo.
    pub(super) fn scrub(&self, message: &str) -> String {
        let (user, password) = self.credentials();
        let written = [self.0.username(), self.0.password().unwrap_or_default()].map(String::from);
        let variables = SECRET_VARIABLES.iter().filter_map(|name| env::var(name).ok());
        let secrets = [user].into_iter().chain(password).chain(written).chain(variables);
        let hide = |text: String, secret: String| text.replace(secret.trim(), "***");
        let text =
            secrets.filter(|secret| !secret.trim().is_empty()).fold(message.to_owned(), hide);
        // The rest of an S3 error's body can hold an IAM role's credentials, which are unknown
        // here.
        let text = text.split_inclusive("</Code>").next().unwrap_or_default();
        let characters = text.chars().map(|c| if c.is_control() { ' ' } else { c });
        characters.take(MESSAGE_CHARACTERS_MAX).collect()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.0.scheme(), &self.0[url::Position::BeforeHost..])
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_in_no_text_whether_or_not_the_url_is_good() {
        let good: Address = "VALKEYS://ann:hunter%2F2@cache:6380/3".parse().unwrap();
        assert_eq!(format!("{good} {good:?}"), "valkeys://cache:6380/3 valkeys://cache:6380/3");
        assert_eq!(good.scrub("ann sent hunter/2\nand hunter%2F2"), "*** sent *** and ***");
        for (url, fault) in [
            ("redis://:hunter/2@cache", "percent-encode"),
            ("redis://ann:12/hunter@cache", "percent-encode"),
            ("ann:hunter@cache:6379", "must start with"),
            ("redis://cache?password=hunter", "no options"),
            ("s3://bucket?endpoint=http://ann:hunter%40host", "without credentials"),
            ("s3://ann:hunter@host:9000/bucket", "endpoint="),
            ("file://hunter/shared", "three slashes"),
            ("file:hunter", "three slashes"),
            ("file:///mnt?hunter", "no options"),
        ] {
            let message = url.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(fault) && !message.contains("hunter"), "{message}");
        }
    }
}
