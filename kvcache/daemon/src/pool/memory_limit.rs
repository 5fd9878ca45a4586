//! How much memory the pool may take. Past a cgroup's limit the kernel kills without warning.

use std::fs;
use std::path::Path;

use kvcache_core::ByteSize;
use kvcache_tier::MemoryLimits;
use kvcache_tier::disk::IndexMemory;

use crate::error::Error;
use crate::settings::OVERHEAD;

/// These three allowances are the Helm chart's too, and `make bench-memory` checks them.
const BASE_BYTES: u64 = 256 << 20;
const POOL_INDEX_DIVISOR: u64 = 64;
const REMOTE_TIER_BYTES: u64 = 1 << 30;
/// Where there is memory to spare, the remote tier may take this share instead.
const REMOTE_TIER_DIVISOR: u64 = 4;
/// The allowances are for the worst case, so under a tighter limit the disk still gets this share.
const DISK_INDEX_DIVISOR: u64 = 8;

/// A quarter of the memory that is free, which leaves room for the engine beside it.
pub fn default_pool_size() -> ByteSize {
    const STEP: u64 = 64 << 20;
    ByteSize((free_memory().0 / 4 / STEP).max(1) * STEP)
}

/// What the host has free, or the cgroup's limit if that is less.
pub fn free_memory() -> ByteSize {
    let root = Path::new("/");
    let free = meminfo(root, "MemAvailable:").into_iter().chain(cgroup_limit(root)).min();
    ByteSize(free.unwrap_or(0))
}

/// `root` is the root of the file system.
pub fn check_pool_fits(root: &Path, pool: ByteSize) -> Result<(), Error> {
    match lowest_limit(root) {
        Some((limit, what)) if pool.0.saturating_add(OVERHEAD.0) > limit => {
            Err(Error::PoolTooLarge { pool, what, limit: ByteSize(limit) })
        }
        _ => Ok(()),
    }
}

/// Shares out what the limit leaves after the pool and the daemon's other needs.
pub(crate) fn for_tiers(root: &Path, pool: ByteSize, has_remote: bool) -> MemoryLimits {
    let spare = lowest_limit(root).map_or(u64::MAX, |(limit, _)| limit.saturating_sub(pool.0));
    let remote = REMOTE_TIER_BYTES.max(spare / REMOTE_TIER_DIVISOR);
    let reserved = pool.0 / POOL_INDEX_DIVISOR + BASE_BYTES + if has_remote { remote } else { 0 };
    let budget = ByteSize(spare.saturating_sub(reserved).max(spare / DISK_INDEX_DIVISOR));
    // The limit is laxer than the budget, so that a directory opens wherever its index fits at all.
    let limit = ByteSize(spare.saturating_sub(OVERHEAD.0 / 2));
    // Reads and writes get a quarter each, since the allocator may keep as much again.
    MemoryLimits { disk_index: IndexMemory { budget, limit }, remote_buffers: ByteSize(remote / 4) }
}

fn lowest_limit(root: &Path) -> Option<(u64, &'static str)> {
    let limits = [
        ("the cgroup's memory limit", cgroup_limit(root)),
        ("the host's memory", meminfo(root, "MemTotal:")),
    ];
    limits.into_iter().filter_map(|(what, limit)| Some((limit?, what))).min()
}

fn meminfo(root: &Path, field: &str) -> Option<u64> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// The lowest limit on this process's cgroup and its ancestors, under cgroup v1 or v2. A
/// container sees its own cgroup at the top of the mount, which the walk upwards reaches too.
fn cgroup_limit(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        (Path::new(group.trim_start_matches('/')).ancestors())
            .filter_map(|group| fs::read_to_string(root.join(mount).join(group).join(file)).ok())
            .filter_map(|limit| limit.trim().parse::<u64>().ok())
            .min()
    };
    memberships.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(files: &[(&str, &str)], pool: &str) -> Result<(), String> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().chain(&[("proc/meminfo", "MemTotal: 8388608 kB\n")]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        check_pool_fits(root.path(), pool.parse().unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_v2_limit_on_an_ancestor_binds() {
        let files = [
            ("proc/self/cgroup", "0::/pod/sidecar\n"),
            ("sys/fs/cgroup/pod/memory.max", "2147483648\n"),
            ("sys/fs/cgroup/pod/sidecar/memory.max", "max\n"),
        ];
        assert_eq!(check(&files, "1984MiB"), Ok(()));
        let message = check(&files, "3GiB").unwrap_err();
        assert!(message.contains("3 GiB") && message.contains("cgroup's memory limit of 2 GiB"));
        assert!(check(&files, "2GiB").is_err());
    }

    #[test]
    fn a_v1_limit_binds_where_the_container_sees_only_its_own_group() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n"),
        ];
        assert!(check(&files, "2GiB").unwrap_err().contains("limit of 1 GiB"));
    }

    #[test]
    fn the_disk_index_gets_what_the_other_allowances_leave_or_else_an_eighth() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("proc")).unwrap();
        fs::write(root.path().join("proc/meminfo"), "MemTotal: 8388608 kB\n").unwrap();
        let mib = |pool: u64, has_remote| {
            for_tiers(root.path(), ByteSize(pool << 20), has_remote).disk_index.budget.0 >> 20
        };
        assert_eq!([mib(4096, false), mib(4096, true), mib(7936, false)], [3776, 2752, 32]);
        let buffers = |pool: u64| for_tiers(root.path(), ByteSize(pool << 20), true).remote_buffers;
        assert_eq!([buffers(0).0 >> 20, buffers(7936).0 >> 20], [512, 256]);
    }

    #[test]
    fn without_a_cgroup_the_host_binds() {
        assert_eq!(check(&[], "4GiB"), Ok(()));
        assert!(check(&[], "9GiB").unwrap_err().contains("the host's memory of 8 GiB"));
    }
}
