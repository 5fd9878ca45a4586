//! What the daemon is started with.

use std::net::SocketAddr;
use std::path::PathBuf;

use kvcache_core::{ByteSize, Policy};
use kvcache_tier::{Settings as TierSettings, compression, disk, remote};

pub(crate) const POOL_MIN: ByteSize = ByteSize(64 << 10);
/// The memory that the daemon needs beside its pool and index.
pub(crate) const OVERHEAD: ByteSize = ByteSize(64 << 20);

#[derive(Clone, Debug)]
pub struct Settings {
    pub socket: PathBuf,
    /// The name or number of a group that may use the sockets too.
    pub socket_group: Option<String>,
    /// The size of the DRAM pool, for all engines and ranks together.
    pub dram: ByteSize,
    /// The nodes that share the DRAM pool. If empty, those of the host's GPUs.
    pub numa_nodes: Vec<u32>,
    /// The size of the HBM pool on each GPU.
    pub hbm: Option<ByteSize>,
    /// The UUIDs of the GPUs that get an HBM pool. If empty, all do.
    pub hbm_gpus: Vec<String>,
    /// Where to serve metrics, health and readiness.
    pub http: Option<SocketAddr>,
    /// A file with the token that guards the page and the metrics. Without it, the token is taken
    /// from the environment.
    pub http_token_file: Option<PathBuf>,
    pub policy: Policy,
    /// A new file in which to record the prompts that are looked up.
    pub record_trace: Option<PathBuf>,
    pub disk: Option<disk::Settings>,
    pub remote: Option<remote::Settings>,
    /// Takes the pools, clients and sockets of the daemon on `socket`, if there is one. Its HTTP
    /// listener and lower tiers stay too, unless others are set here.
    pub takeover: Option<Takeover>,
}

/// The settings that a takeover changes. Where one is `None`, the old daemon's value stays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Takeover {
    pub dram: Option<ByteSize>,
    pub policy: Option<Policy>,
    pub compression: Option<compression::Mode>,
}

impl Settings {
    /// Settings for a DRAM pool and nothing else.
    pub fn new(socket: PathBuf, dram: ByteSize) -> Self {
        let (numa_nodes, hbm, hbm_gpus, http, policy, record_trace) = Default::default();
        let (socket_group, http_token_file, disk, remote, takeover) = Default::default();
        Self {
            socket,
            socket_group,
            http_token_file,
            dram,
            numa_nodes,
            hbm,
            hbm_gpus,
            http,
            policy,
            record_trace,
            disk,
            remote,
            takeover,
        }
    }

    /// The lower tiers, fastest first. Any that is not set here is taken from `previous`.
    pub(crate) fn tiers(&self, previous: &[TierSettings]) -> Vec<TierSettings> {
        let disk = self.disk.as_ref().or(previous.iter().find_map(TierSettings::as_disk));
        // The path is made absolute, since a daemon that takes over may run in another directory.
        let disk = disk.cloned().map(|disk| {
            let folder = std::path::absolute(&disk.folder).unwrap_or(disk.folder);
            TierSettings::Disk(disk::Settings { folder, ..disk })
        });
        let remote = self.remote.as_ref().or(previous.iter().find_map(TierSettings::as_remote));
        let mut tiers =
            Vec::from_iter(disk.into_iter().chain(remote.cloned().map(TierSettings::Remote)));
        let changed = self.takeover.and_then(|takeover| takeover.compression);
        if let Some(mode) = changed.or(previous.first().map(TierSettings::compression)) {
            tiers.iter_mut().for_each(|tier| tier.set_compression(mode));
        }
        tiers
    }
}
