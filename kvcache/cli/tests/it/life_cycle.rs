//! When the daemon or a client dies, or runs under tight limits, nothing leaks or exceeds a limit.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;

use kvcache_client::{Client, Direction, Identity};
use kvcache_core::Namespace;
use kvcache_proto::pool_socket::{SegmentKind, send_segment};
use kvcache_proto::v1;
use rustix::process::Signal;

use crate::raw_client::{RawClient, begin, open_session};
use crate::support::{Engine, Process, TIMEOUT, TestHost, eventually};

const KVCACHE: &str = env!("CARGO_BIN_EXE_kvcache");

#[test]
fn clients_killed_at_each_stage_leave_only_what_they_committed() {
    let host = TestHost::new();
    let daemon = host.serve("64KiB");
    let engine = Engine::attach(&host.socket(), 16, 4096);
    let kept = engine.keys(1, 8);
    assert_eq!(engine.store(&kept), Ok(8));
    let pool_mappings = || daemon.file("maps").matches("memfd:").count();
    let (descriptors, mappings) = (daemon.descriptors().len(), pool_mappings());
    for round in 0..12 {
        let (client, unfinished) = (RawClient::connect(&host), engine.keys(2 + round, 8));
        let leases = [(Direction::Load, &kept), (Direction::Store, &unfinished)];
        for (direction, keys) in &leases[..round as usize % 3] {
            assert_eq!(client.lease(*direction, &engine, keys).blocks, 8);
        }
        let session = OwnedFd::from(client.stream.try_clone().unwrap());
        let holder = Process(Command::new("sleep").arg("600").stdin(session).spawn().unwrap());
        drop(client);
        assert_eq!(host.status().unwrap()["leases"], round % 3);

        drop(holder);
        eventually(|| host.status().unwrap()["clients"].as_array().unwrap().len() == 1);
        let status = host.status().unwrap();
        assert_eq!([&status["leases"], &status["tiers"]["dram"]["blocks"]], [0, 8]);
        assert_eq!((engine.load(&kept), engine.load(&unfinished)), (Ok(8), Ok(0)));
        eventually(|| host.status().unwrap()["leases"] == 0);
    }
    eventually(|| daemon.descriptors().len() <= descriptors);
    assert_eq!(pool_mappings(), mappings);
    assert_eq!(engine.store(&engine.keys(99, 16)), Ok(16));
}

#[test]
fn a_session_ends_even_if_its_own_descriptor_was_sent_down_it() {
    let host = TestHost::new();
    let daemon = host.serve("64KiB");
    let (stream, _) = open_session(&host);
    daemon.signal(Signal::STOP);
    (0..8).for_each(|_| send_segment(stream.as_fd(), SegmentKind::Dram, stream.as_fd()).unwrap());
    drop(stream);
    daemon.signal(Signal::CONT);
    eventually(|| host.status().unwrap()["clients"].as_array().unwrap().is_empty());
}

#[test]
fn ten_crashes_leave_no_file_and_no_dead_pool() {
    // No other test has a pool of this size, so its mappings can be told from theirs.
    const POOL_BYTES: u64 = 77 * 4096;
    let mapped_pools = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let pools = maps.lines().filter(|line| line.contains("memfd:kvcache-pool"));
        let ranges = pools.filter_map(|line| line.split_once(' ')?.0.split_once('-'));
        let address = |text| u64::from_str_radix(text, 16).unwrap();
        ranges.filter(|&(start, end)| address(end) - address(start) == POOL_BYTES).count()
    };
    let host = TestHost::new();
    let serve = || host.serve(&format!("{POOL_BYTES}B"));
    let mut daemon = serve();
    let engine = Engine::attach(&host.socket(), 4, 4096);
    for keys in (0..10).map(|round| engine.keys(round, 4)) {
        eventually(|| engine.store(&keys) == Ok(4));
        assert_eq!((engine.load(&keys), mapped_pools()), (Ok(4), 1));
        assert!(!daemon.file("maps").contains("/dev/shm"));
        drop(daemon);
        eventually(|| mapped_pools() == 0);
        daemon = serve();
    }
    let files = fs::read_dir(host.file("")).unwrap().map(|file| file.unwrap().file_name());
    let mut names = Vec::from_iter(files);
    names.sort();
    assert_eq!(names, ["kvcache.sock", "kvcache.sock.next", "kvcache.sock.pool", "log"]);
}

#[test]
#[ignore = "needs user namespaces: make test-rust"]
fn in_namespaces_a_daemon_needs_no_shared_namespace_no_dev_shm_and_no_locked_memory() {
    let confined = |program: &str| {
        let script = "mount -t tmpfs -o size=64k none /dev/shm && ulimit -l 64 && exec \"$@\"";
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "--ipc", "--net", "--pid", "--kill-child"]);
        command.args(["sh", "-c", script, "sh", program]);
        command
    };
    let host = TestHost::new();
    let _daemon =
        host.start(confined(KVCACHE).args(["serve", "--dram=8MiB", "--socket"]).arg(host.socket()));
    let engine = Engine::attach(&host.socket(), 8, 1 << 20);
    let keys = engine.keys(1, 8);
    assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(8), Ok(8)));
    assert_eq!(host.status().unwrap()["clients"][0]["pid"], 0);
}

#[test]
fn a_pool_that_two_ranks_fill_takes_its_size_and_holds_what_the_log_says() {
    const POOL_BYTES: u64 = 1126 << 20;
    const BLOCKS: usize = 20_000;
    let host = TestHost::new();
    let daemon = host.serve(&format!("{POOL_BYTES}B"));
    let mut engine = Engine::attach(&host.socket(), 1, 4096);
    engine.namespace = Namespace { shard_bytes: vec![48_000; 2], ..engine.namespace.clone() };
    let namespace = Some(engine.namespace.clone());
    let identity = Identity {
        name: "big".into(),
        namespace,
        engine_capacity_tokens: 200_000,
        ..Default::default()
    };
    let scheduler = Client::new(&host.socket(), identity).unwrap();
    scheduler.attached(TIMEOUT).unwrap();
    let promised = POOL_BYTES / 96_000 * 16;
    for text in [
        "6000 bytes per token over 2 rank(s)",
        &format!("the 1.1 GiB pool, for all ranks together, holds {promised} tokens"),
        "than the own cache of engine \"big\" (200000)",
        "DRAM pool ready",
    ] {
        eventually(|| host.log().contains(text));
    }

    let (rank, keys) = (RawClient::connect(&host), engine.keys(1, BLOCKS));
    for shard in 0..2 {
        let request = v1::BeginRequest { shard, ..begin(&engine, rank.session, &keys) };
        rank.finish(&rank.call(Direction::Store, request));
    }
    let held = 16 * host.lookup(&keys, false) as u64;
    assert!((promised * 98 / 100..=promised).contains(&held), "{held} of {promised}");
    let status = daemon.file("status");
    let kib = |field: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or("0");
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let resident = (kib("VmHWM:") + kib("HugetlbPages:")) << 10;
    assert!((POOL_BYTES..POOL_BYTES + (64 << 20)).contains(&resident), "{resident}");
}
