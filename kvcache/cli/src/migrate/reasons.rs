//! Why a setting of LMCache's has no equivalent.

/// Patterns for [`super::entries::Entry::key`], separated by spaces, and the reason that they
/// share. A `*` matches any text.
const REASONS: [(&str, &str); 22] = [
    ("chunk_size", "the block size follows from vLLM's"),
    ("*hash_algorithm", "keys are always SHA-256, and need no PYTHONHASHSEED"),
    ("remote_serde", "blocks are never changed, and only compressed losslessly: see compression"),
    ("save_decode_cache", "generated blocks are always stored"),
    ("save_unfull_chunk *save_chunk_meta", "only full blocks are stored"),
    ("use_layerwise enable_async_loading", "a load always runs in the background, for all layers"),
    ("*hugepages", "the pool uses huge pages where the host has them"),
    ("numa_mode", "the pool goes on the GPUs' nodes: see numa_nodes"),
    ("reserve_local_cpu_size *lazy* l1_init_size_gb", "the pool's size is set by dram"),
    ("*first_rank*", "an MLA model is always stored once for all ranks"),
    ("*blend*", "only prefixes are reused"),
    ("*p2p*", "daemons share blocks only through a remote store: see remote"),
    (
        "enable_pd enable_xpyd pd_* *nixl* transfer_channel",
        "prefill and decode hosts share blocks through a remote store: see remote",
    ),
    (
        "*controller* coordinator_* *instance_id lmcache_worker_*",
        "there is no controller: each daemon has its own admin commands",
    ),
    ("*kv_event*", "events go out through vLLM: give it --kv-events-config"),
    ("lookup_timeout_ms", "set lookup_timeout_ms in vLLM's kv_connector_extra_config"),
    ("blocking_timeout_secs *request_timeout *connection_timeout", "see remote_timeout"),
    ("*num_workers *num_threads *num_io_threads", "for a remote store, see remote_connections"),
    ("internal_api_server* prometheus_port", "set http for metrics and health"),
    ("host port transport mp_* max_*workers", "engines reach the daemon on its Unix socket"),
    ("*gds* *use_odirect", "the disk tier uses direct I/O to and from DRAM: see disk_io"),
    ("eviction_*", "the pool fills up, and evicts only what a store needs"),
];

pub fn of(key: &str) -> Option<&'static str> {
    let key = key.strip_prefix("extra_config.").unwrap_or(key);
    let matches = |pattern: &str| match pattern.split('*').collect::<Vec<_>>()[..] {
        [start, end] => key.starts_with(start) && key.ends_with(end),
        [_, middle, _] => key.contains(middle),
        _ => key == pattern,
    };
    REASONS.iter().find(|(patterns, _)| patterns.split(' ').any(matches)).map(|(_, reason)| *reason)
}
