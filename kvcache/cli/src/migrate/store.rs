//! Combines LMCache's remote URL and its separate options into one URL for `--remote`.

use kvcache_daemon::remote::{Address, PASSWORD_VARIABLE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::conversion::Conversion;
use super::entries::{Entries, Entry};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// For text that may be percent-encoded already.
const RESERVED_BUT_PERCENT: &AsciiSet = &RESERVED.remove(b'%');
const RESERVED_BUT_SLASH: &AsciiSet = &RESERVED.remove(b'/');
/// The size of a shared folder on which LMCache had no limit.
const DEFAULT_FOLDER_GIB: f64 = 100.0;

/// The parts of a store's URL. The credentials are percent-encoded.
struct Store {
    scheme: &'static str,
    user: Option<String>,
    password: Option<String>,
    /// Everything after the credentials.
    location: String,
}

pub fn convert(label: &str, url: &str, options: &mut Entries, conversion: &mut Conversion) {
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    let store = match &*scheme.to_lowercase() {
        "s3" => s3(rest, options, conversion),
        scheme @ ("redis" | "rediss" | "redis-cluster" | "resp" | "valkey") => {
            Ok(valkey(scheme, rest, options))
        }
        "redis-sentinel" => Err("kvcache does not ask Sentinel: set remote to the primary"),
        // LMCache ignores the host and the port.
        "fs" => return folder(label, &rest[rest.find('/').unwrap_or(0)..], 0.0, conversion),
        _ => Err("kvcache's remote stores are Valkey, Redis, S3 and a shared folder"),
    };
    let mut store = match store {
        Ok(store) => store,
        Err(reason) => return conversion.leave_out(label, reason),
    };
    if !conversion.keeps_secrets && store.password.take().is_some() {
        let variables = if store.scheme == "s3" {
            store.user = None;
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        } else {
            PASSWORD_VARIABLE
        };
        conversion.note(format!(
            "remote lacks its credentials: set {variables} for the daemon, or use --show-secrets."
        ));
    }
    let Store { scheme, user, password, location } = store;
    let login = user.unwrap_or_default() + &password.map(|p| format!(":{p}")).unwrap_or_default();
    let at = if login.is_empty() { "" } else { "@" };
    match format!("{scheme}://{login}{at}{location}").parse::<Address>() {
        Ok(address) => conversion.settings.push(("remote", address.reveal().into())),
        Err(error) => conversion.leave_out(label, &error.to_string()),
    }
}

/// LMCache's folder may be shared between hosts, which a disk tier cannot be. `gib` is 0 if it has
/// no limit.
pub fn folder(label: &str, paths: &str, gib: f64, conversion: &mut Conversion) {
    let path = conversion.first_path(label, paths).filter(|path| path.starts_with('/'));
    let url = path.map(|path| format!("file://{}", encode(path, RESERVED_BUT_SLASH)));
    let Some(Ok(address)) = url.map(|url| url.parse::<Address>()) else {
        let reason = "it lacks a folder's whole path: set remote to file:///PATH, and remote_size";
        return conversion.leave_out(label, reason);
    };
    conversion.settings.push(("remote", address.reveal().into()));
    conversion.set_size("remote-size", if gib > 0.0 { gib } else { DEFAULT_FOLDER_GIB });
    conversion.note(if gib > 0.0 {
        "remote_size is for all daemons that share the folder together.".into()
    } else {
        format!(
            "LMCache had no limit on its folder, so remote_size is {DEFAULT_FOLDER_GIB} GiB. Set \
             it to what all daemons together may use."
        )
    });
    conversion.note(
        "kvcache uses only the folder's subdirectory kvcache, and never deletes LMCache's files. \
         If no other host shares the folder, you can use it as disk instead.",
    );
}

fn valkey(scheme: &str, rest: &str, options: &mut Entries) -> Store {
    let (login, location) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    // LMCache decodes the credentials of a plain Redis URL, but not a cluster's.
    let written = |text: &str| {
        let escaped = if scheme == "redis-cluster" { RESERVED } else { RESERVED_BUT_PERCENT };
        (!text.is_empty()).then(|| encode(text, escaped))
    };
    let mut secret = |names| option(options, names).map(|entry| encode(&entry.value, RESERVED));
    let user = secret(&["valkey_username", "username", "resp_username"]).or(written(user));
    let password = secret(&["valkey_password", "password", "resp_password"]).or(written(password));
    // The first node of a cluster is enough, since the daemon discovers the others from it.
    let mut location = location.split(',').next().unwrap_or_default().trim().to_owned();
    let mode = option(options, &["valkey_mode", "cluster_mode"]);
    let is_cluster = mode.is_some_and(|mode| mode.value == "cluster" || mode.is_true());
    if let Some(database) = option(options, &["valkey_database", "database_id"])
        && !is_cluster
    {
        location = format!("{}/{}", location.trim_end_matches('/'), database.value);
    }
    let scheme = match scheme {
        "valkey" if option(options, &["tls_enable"]).is_some_and(|tls| tls.is_true()) => "valkeys",
        "valkey" => "valkey",
        "rediss" => "rediss",
        _ => "redis",
    };
    Store { scheme, user, password, location }
}

/// LMCache names a bucket by its virtual host, such as `BUCKET.s3.REGION.amazonaws.com`.
fn s3(
    host: &str,
    options: &mut Entries,
    conversion: &mut Conversion,
) -> Result<Store, &'static str> {
    const NO_BUCKET: &str = "it names no bucket: set remote to s3://BUCKET?endpoint=URL";
    let host = host.trim_end_matches('/');
    let is_plain = option(options, &["disable_tls"]).is_some_and(|plain| plain.is_true());
    let region = option(options, &["s3_region"]);
    let mut query =
        Vec::from_iter(region.map(|name| format!("region={}", encode(&name.value, RESERVED))));
    let bucket = if host.contains(['@', '/', '?']) {
        return Err("it is more than a bucket's host name: set remote to s3://BUCKET/PREFIX");
    } else if host.contains(".s3express-") {
        return Err("S3 Express is not converted: set remote to a general-purpose bucket");
    } else if host.ends_with(".amazonaws.com") {
        host.rsplit_once(".s3").ok_or(NO_BUCKET)?.0
    } else {
        let is_name = |(first, _): &(&str, &str)| first.parse::<u8>().is_err();
        let (bucket, server) = host.split_once('.').filter(is_name).ok_or(NO_BUCKET)?;
        query.push(format!("endpoint={}://{server}", if is_plain { "http" } else { "https" }));
        conversion.note("The first part of the S3 host's name was taken as the bucket.");
        bucket
    };
    let mut secret = |names| option(options, names).map(|entry| encode(&entry.value, RESERVED));
    let keys = secret(&["aws_access_key_id"]).zip(secret(&["aws_secret_access_key"]));
    let (user, password) = keys.unzip();
    let location = format!("{bucket}?{}", query.join("&")).trim_end_matches('?').into();
    Ok(Store { scheme: "s3", user, password, location })
}

/// Returns the first of `names` that is set, in `extra_config` or at the top level. Removes all of
/// them, so that none is reported as left out.
fn option(options: &mut Entries, names: &[&str]) -> Option<Entry> {
    let keys = names.iter().flat_map(|name| [format!("extra_config.{name}"), name.to_string()]);
    keys.filter_map(|key| options.take(&key)).reduce(|first, _| first)
}

fn encode(text: &str, escaped: &'static AsciiSet) -> String {
    utf8_percent_encode(text, escaped).to_string()
}
