//! The flags that several commands share.
//!
//! [`ServeFlags`] is the one definition of the daemon's settings. The variables, the config file's
//! keys and docs/reference/settings.md are derived from it.

use std::any::TypeId;
use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Args, Command, value_parser};
use kvcache_core::{ByteSize, Policy};
use kvcache_daemon::{Settings, compression, default_pool_size, disk, remote};
use kvcache_proto::{socket_path, user_path};

use crate::output::LogFormat;

/// The first setting of each pair needs the second. clap's `requires` cannot check this, since
/// either setting may come from a variable or the config file.
pub const NEEDS: [(&str, &str); 8] = [
    ("hbm-gpus", "hbm"),
    ("disk", "disk-size"),
    ("disk-size", "disk"),
    ("disk-io", "disk"),
    ("remote-size", "remote"),
    ("remote-connections", "remote"),
    ("remote-timeout", "remote"),
    ("http-token-file", "http"),
];
pub const SOCKET_ID: &str = "socket";
pub const CONFIG_SIZE_MAX: ByteSize = ByteSize(64 << 10);
const TIMEOUT_MAX: Duration = Duration::from_secs(3600);

#[derive(Debug, Args)]
pub struct Socket {
    /// The daemon's Unix socket [default: $KVCACHE_SOCKET, or /tmp/kvcache-$UID/kvcache.sock]
    #[arg(id = SOCKET_ID, long = "socket", value_name = "PATH")]
    pub chosen: Option<PathBuf>,
}

impl Socket {
    pub fn path(&self) -> PathBuf {
        self.chosen.clone().unwrap_or_else(socket_path::default)
    }
}

// The flags of a command that calls a running daemon.
#[derive(Debug, Args)]
pub struct ClientFlags {
    #[command(flatten)]
    pub socket: Socket,
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct ServeFlags {
    #[command(flatten)]
    pub daemon: DaemonFlags,
    /// Replace the daemon that is running on the socket, if any, and keep its cached blocks and
    /// its clients. Only for `kvcache serve`
    #[arg(long)]
    pub takeover: bool,
    /// Stop when standard input closes, so that the daemon ends even if its parent is killed
    #[arg(long, hide = true)]
    pub until_stdin_closes: bool,
}

/// The flags that `serve` and `run` share.
#[derive(Debug, Args)]
pub struct DaemonFlags {
    /// A TOML file of these settings, or an LMCache YAML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub socket: Socket,
    /// A group (name or number) that may also use the socket. Its members can read and write the
    /// whole cache [default: none]
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<String>,
    /// The size of the cache in host memory (the DRAM pool), such as 64GiB. All engines and ranks
    /// share it [default: a quarter of free memory]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    pub dram: Option<ByteSize>,
    /// The NUMA nodes to spread the DRAM pool over, such as 0,1 [default: those of the host's GPUs]
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    numa_nodes: Vec<u32>,
    /// The size of a cache in each GPU's memory (the HBM pool), such as 20GiB [default: none]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    hbm: Option<ByteSize>,
    /// The GPUs that get an HBM pool, by the UUIDs that `kvcache doctor` lists. The start of a UUID
    /// is enough [default: all]
    #[arg(long, value_name = "UUIDS", value_delimiter = ',')]
    hbm_gpus: Vec<String>,
    /// A directory for the disk tier. Blocks there survive a restart of the daemon [default: none]
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// The most disk space that the disk tier may use, such as 1TiB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    disk_size: Option<ByteSize>,
    /// How to read and write the disk: auto (io_uring and direct I/O, where the host allows them),
    /// threads (no io_uring) or buffered (no io_uring and no direct I/O) [default: auto]
    #[arg(long, value_name = "MODE")]
    disk_io: Option<disk::Io>,
    /// A remote store that several daemons can share: valkey://HOST:PORT or redis://HOST:PORT
    /// (valkeys:// or rediss:// for TLS), s3://BUCKET/PREFIX, optionally followed by
    /// ?endpoint=URL&region=NAME, or a shared folder as file:///PATH [default: none]
    #[arg(long, value_name = "URL", value_parser = SecretUrl)]
    remote: Option<remote::Address>,
    /// The most space that all daemons together may use in a shared folder, such as 10TiB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    remote_size: Option<ByteSize>,
    /// The number of connections that read from the remote store, 1 to 1024. Writes use half as
    /// many [default: 8, or 16 for a folder, or 32 for S3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    remote_connections: Option<u16>,
    /// How long to wait for the remote store to answer, such as 500ms. Larger transfers are allowed
    /// more time [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    remote_timeout: Option<Duration>,
    /// When to compress blocks, without loss, on the disk and in the remote store: auto (where that
    /// does not slow loads), on or off [default: auto]
    #[arg(long, value_name = "MODE")]
    pub compression: Option<compression::Mode>,
    /// Serve metrics, health checks and a status page at this address, such as 9400 (this host
    /// only) or 0.0.0.0:9400 [default: none]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    http: Option<SocketAddr>,
    /// A file with the token that protects the metrics and the status page. Without a token, only
    /// this host can read them [default: $KVCACHE_HTTP_TOKEN]
    #[arg(long, value_name = "FILE")]
    http_token_file: Option<PathBuf>,
    /// The eviction policy: learned, which keeps the blocks most likely to be reused, or lru
    /// [default: learned]
    #[arg(long)]
    pub policy: Option<Policy>,
    /// Record each prompt's time, length and block ids (never tokens), for `kvcache plan --trace`
    /// [default: none]
    #[arg(long, value_name = "FILE")]
    record_trace: Option<PathBuf>,
    /// The format of the log on standard error: text, or json (one object per line) [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

impl DaemonFlags {
    pub fn settings(&self) -> Settings {
        let disk = self.disk.clone().zip(self.disk_size);
        let io = self.disk_io.unwrap_or_default();
        let compression = self.compression.unwrap_or_default();
        Settings {
            socket: self.socket.path(),
            socket_group: self.socket_group.clone(),
            dram: self.dram.unwrap_or_else(default_pool_size),
            numa_nodes: self.numa_nodes.clone(),
            hbm: self.hbm,
            hbm_gpus: self.hbm_gpus.clone(),
            http: self.http,
            http_token_file: self.http_token_file.clone(),
            policy: self.policy.unwrap_or_default(),
            record_trace: self.record_trace.clone(),
            disk: disk.map(|(folder, size)| disk::Settings { folder, size, io, compression }),
            remote: self.remote.clone().map(|address| remote::Settings {
                address,
                size: self.remote_size,
                connections: self.remote_connections.map(usize::from),
                timeout: self.remote_timeout.unwrap_or(remote::DEFAULT_TIMEOUT),
                compression,
            }),
            takeover: None,
        }
    }
}

/// A parser of the daemon's settings alone.
pub fn definition() -> Command {
    expand_paths(ServeFlags::augment_args(Command::new("kvcache").no_binary_name(true)))
}

/// Makes every path argument expand a leading `~`, which a shell does not do in `--disk=~/cache`.
pub fn expand_paths(command: Command) -> Command {
    map_args(command, &|arg| {
        let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        let parser = PathBufValueParser::new().try_map(user_path::expand);
        if is_path { arg.value_parser(parser) } else { arg }
    })
}

/// Applies `change` to the arguments of `command` and of all its subcommands.
pub fn map_args(command: Command, change: &impl Fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|inner| map_args(inner, change))
}

/// Parses `--remote`. clap's own parsers quote a bad value, which here may contain a password.
#[derive(Clone)]
struct SecretUrl;

impl TypedValueParser for SecretUrl {
    type Value = remote::Address;

    fn parse_ref(
        &self,
        _: &Command,
        _: Option<&Arg>,
        url: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let address = url.to_string_lossy().parse();
        address.map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")))
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let port = ["localhost:", ":"].iter().find_map(|host| text.strip_prefix(host)).unwrap_or(&text);
    (port.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()))
        .map_err(|_| "give a port such as 9400, or an IP address and a port such as 0.0.0.0:9400")
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = crate::parse_duration(text).ok();
    (time.filter(|time| (Duration::from_millis(1)..=TIMEOUT_MAX).contains(time)))
        .ok_or("give a time from 1ms to 1h with its unit, such as 500ms or 2s")
}
