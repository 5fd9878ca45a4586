//! Paths as people write them in a file or a variable, where no shell has expanded them.

use std::path::PathBuf;

/// Expands a leading `~`. Refuses other forms that would make a folder with a name nobody meant.
pub fn expand(path: PathBuf) -> Result<PathBuf, String> {
    let text = path.to_string_lossy();
    let is_variable = |part: &str| part.starts_with('$') || part.contains("${");
    let fault = if text.split('/').any(is_variable) {
        "has a variable, which kvcache does not expand: write its value"
    } else if text.starts_with(['"', '\'']) {
        "starts with a quotation mark: remove the quotes"
    } else if text.contains("://") {
        "is a URL: write a path, such as /var/lib/kvcache"
    } else if let Ok(rest) = path.strip_prefix("~") {
        match std::env::home_dir().filter(|home| home.is_absolute()) {
            Some(home) => return Ok(home.join(rest)),
            None => "starts with ~, but this user has no home directory: write it in full",
        }
    } else if text.starts_with('~') {
        "starts with ~ and a name: write it in full, or start it with ./"
    } else {
        return Ok(path);
    };
    Err(format!("the path {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_honoured_or_refused() {
        let home = std::env::home_dir().unwrap();
        assert_eq!(expand("~/kvcache".into()), Ok(home.join("kvcache")));
        for plain in ["./~", "/mnt/a~b", "cache", "/mnt/c$"] {
            assert_eq!(expand(plain.into()), Ok(plain.into()));
        }
        for (path, cause) in [
            ("$HOME/kvcache", "variable"),
            ("/mnt/cache-${USER}", "variable"),
            ("~ann/kvcache", "in full"),
            ("\"/mnt/kvcache\"", "quotes"),
            ("file:///mnt/kvcache", "URL"),
        ] {
            assert!(expand(path.into()).unwrap_err().contains(cause), "{path}");
        }
    }
}
