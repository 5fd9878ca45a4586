//! The checks that need no GPU. Where possible, each tries the operation itself.

use std::ffi::CStr;
use std::path::Path;
use std::sync::Arc;

use kvcache_core::ByteSize;
use kvcache_proto::{check_daemon_version, socket_path};
use kvcache_transfer::gpu::{DRIVER_VARIABLE, Driver, GpuError, GpuInfo, Vendor};
use kvcache_transfer::{PageKind, Segment, numa};
use rustix::fs::Access;
use rustix::process::{Resource, getrlimit};

use super::Finding;
use crate::status;

const PROBE_BYTES: usize = 2 << 20;

/// A report of a problem quotes the doctor, so the doctor says what is running.
pub fn versions() -> Finding {
    let system = rustix::system::uname();
    let [release, machine] = [system.release(), system.machine()].map(CStr::to_string_lossy);
    Finding::ok("kvcache", format!("{}, on Linux {release} ({machine})", env!("CARGO_PKG_VERSION")))
}

pub fn memlock(dram: ByteSize, driver: Option<&Driver>) -> Finding {
    const CHECK: &str = "memlock";
    let Some(limit) = getrlimit(Resource::Memlock).current.map(ByteSize) else {
        return Finding::ok(CHECK, "unlimited");
    };
    match driver.map(Driver::vendor) {
        _ if limit >= dram => Finding::ok(CHECK, format!("{limit}, enough for a pool of {dram}")),
        Some(Vendor::Hip) => Finding::warning(
            CHECK,
            format!("{limit}, less than the pool of {dram} that a worker may pin"),
            "start vLLM under `ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`",
        ),
        Some(Vendor::Cuda) => Finding::ok(CHECK, format!("{limit}, a limit that CUDA ignores")),
        None => Finding::ok(CHECK, format!("{limit}; with no GPU nothing is pinned")),
    }
}

pub fn huge_pages() -> Finding {
    const CHECK: &str = "huge pages";
    match Segment::create(PROBE_BYTES).map(|segment| segment.pages()) {
        Ok(PageKind::Small) => Finding::warning(
            CHECK,
            "the pool would be on small pages, which are slower to pin and to copy",
            "write `advise` to /sys/kernel/mm/transparent_hugepage/shmem_enabled, or reserve \
             pages with `sysctl vm.nr_hugepages`",
        ),
        Ok(kind) => Finding::ok(CHECK, format!("the pool would start on {kind}")),
        Err(error) => Finding::failure(
            CHECK,
            format!("cannot make shared memory: {error}"),
            "allow memfd_create in this process's seccomp profile",
        ),
    }
}

pub fn memory_limit(dram: ByteSize) -> Finding {
    const CHECK: &str = "memory limit";
    let free = kvcache_daemon::free_memory();
    match kvcache_daemon::check_pool_fits(Path::new("/"), dram) {
        Err(error) => Finding::failure(CHECK, error, "lower --dram, or raise the limit"),
        Ok(()) if dram > free => Finding::warning(
            CHECK,
            format!("a pool of {dram} fits the limits, but only {free} is free"),
            "lower --dram, unless a running daemon already holds that memory",
        ),
        Ok(()) => Finding::ok(CHECK, format!("a pool of {dram} fits the cgroup and the host")),
    }
}

pub fn numa() -> Finding {
    const CHECK: &str = "NUMA";
    let (nodes, near_gpus) = (numa::memory_nodes(), numa::gpu_nodes());
    let refused = |&&node: &&u32| {
        !Segment::create_near(PROBE_BYTES, Some(node)).is_ok_and(|made| made.node().is_some())
    };
    if nodes.len() < 2 {
        Finding::ok(CHECK, "one node")
    } else if near_gpus.is_empty() {
        let detail = format!("nodes {nodes:?}, and no GPU is known to be on any");
        Finding::warning(CHECK, detail, "name the engine's nodes with --numa-nodes")
    } else if let Some(node) = near_gpus.iter().find(refused) {
        Finding::warning(
            CHECK,
            format!("a GPU is on node {node}, where this process may not place memory"),
            "give the daemon CAP_SYS_NICE, or name the nodes that it may use with --numa-nodes",
        )
    } else {
        Finding::ok(CHECK, format!("the pool would be on the GPUs' nodes, {near_gpus:?}"))
    }
}

pub fn socket(path: &Path) -> Finding {
    const CHECK: &str = "socket";
    const ELSEWHERE: &str = "choose another path with --socket";
    if let Err(error) = socket_path::validate(path).and_then(|()| socket_path::check_owner(path)) {
        if error.kind() != std::io::ErrorKind::NotFound {
            return Finding::failure(CHECK, error, ELSEWHERE);
        }
    } else if kvcache_daemon::is_listening(path) {
        return match status::fetch(path) {
            Ok(status) => match check_daemon_version(&status) {
                Ok(()) => Finding::ok(CHECK, format!("a daemon answers on {path:?}")),
                Err(mismatch) => Finding::failure(CHECK, mismatch, "use one release for both"),
            },
            Err(error) => Finding::failure(CHECK, error, "restart the daemon"),
        };
    }
    if path.is_file() || path.is_dir() {
        return Finding::failure(CHECK, format!("{path:?} is not a socket"), ELSEWHERE);
    }
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let folder = path.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(&path);
    match rustix::fs::access(folder, Access::WRITE_OK) {
        Ok(()) if folder.is_dir() => {
            Finding::ok(CHECK, format!("no daemon is on {path:?}, and one can start there"))
        }
        _ => Finding::failure(CHECK, format!("cannot make a socket in {folder:?}"), ELSEWHERE),
    }
}

pub fn drivers(driver: &Result<Arc<Driver>, GpuError>, required: bool) -> Finding {
    const CHECK: &str = "GPU driver";
    let described = driver.clone().and_then(|driver| {
        let gpus: Vec<_> = driver.gpus()?.iter().map(GpuInfo::to_string).collect();
        Ok(format!("{driver}: {}", gpus.join(", ")))
    });
    let remedy = format!(
        "vLLM's CPU backend needs none. Otherwise give this process the GPU's device files, or \
         set {DRIVER_VARIABLE} to the driver's library"
    );
    match described {
        Ok(text) => Finding::ok(CHECK, text),
        Err(error) if required => Finding::failure(CHECK, error, remedy),
        Err(error) => Finding::warning(CHECK, error, remedy),
    }
}
