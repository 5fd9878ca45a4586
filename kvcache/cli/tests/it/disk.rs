//! The disk tier, through the real daemon. Every load checks its bytes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use kvcache_client::{Direction, Job, Part, Worker};
use kvcache_core::Namespace;
use kvcache_transfer::{Layout, Memory};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use crate::support::{Engine, Process, TIMEOUT, TestHost, eventually, refusal};

const PAGE_BYTES: usize = 16 << 10;

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// Stores a prompt of eight blocks in the first slots of the first segment, and kills the daemon.
fn stored_and_killed(host: &TestHost) -> Engine {
    let _daemon = host.serve_with_disk("1MiB", "4MiB", &[]);
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    assert_eq!(engine.store(&engine.keys(1, 8)), Ok(8));
    host.wait_for_disk();
    engine
}

fn restart(host: &TestHost, engine: &Engine) -> Process {
    let daemon = host.serve_with_disk("1MiB", "4MiB", &[]);
    engine.reattach();
    daemon
}

#[test]
fn blocks_outlive_a_kill_and_a_lookup_brings_them_back_into_dram() {
    let host = TestHost::new();
    let engine = stored_and_killed(&host);
    let (_daemon, keys) = (restart(&host, &engine), engine.keys(1, 8));
    // A client that does not ask for lower tiers could not load from them.
    assert_eq!(host.lookup(&keys, false), 0);
    assert_eq!(engine.search(&keys), Ok(8));
    eventually(|| host.lookup(&keys, false) == 8);
    assert_eq!((engine.load(&keys), engine.load(&keys)), (Ok(8), Ok(8)));
    assert_eq!(host.number("/tiers/disk/loaded_bytes"), 8 * PAGE_BYTES as u64);
    assert_eq!(host.number("/tiers/disk/hit_blocks"), 8);
}

#[test]
fn two_models_that_take_turns_on_a_full_disk_keep_their_newest_prompts() {
    let host = TestHost::new();
    let _daemon = host.serve_with_disk("1MiB", "4MiB", &[]);
    let [a, b] = ["a", "b"].map(|model| Engine::attach(&host.socket(), 8, PAGE_BYTES).named(model));
    let turns = (0..32).map(|_| &a).chain([&b, &a].into_iter().cycle().take(8));
    for (prompt, engine) in (0..).zip(turns) {
        assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8));
        host.wait_for_disk();
    }
    assert_eq!(host.disk_tokens("b"), 4 * 8 * 16);
}

#[test]
fn a_prefix_of_ten_pools_streams_through_with_each_kind_of_io() {
    // The second size is no multiple of a disk's sector.
    for (io, page_bytes) in
        [("auto", PAGE_BYTES), ("auto", 10_016), ("threads", 10_016), ("buffered", PAGE_BYTES)]
    {
        let host = TestHost::new();
        let _daemon = host.serve_with_disk("512KiB", "16MiB", &["--disk-io", io]);
        let blocks = (5 << 20) / page_bytes;
        let engine = Engine::attach(&host.socket(), blocks, page_bytes);
        let keys = engine.keys(1, blocks);
        assert_eq!(engine.store(&keys), Ok(blocks), "{io}");
        host.wait_for_disk();
        assert_eq!((engine.search(&keys), engine.load(&keys)), (Ok(blocks), Ok(blocks)), "{io}");
        assert!(io == "auto" || host.log().contains("with threads"), "{}", host.log());
    }
}

#[test]
fn two_ranks_stream_their_own_shards() {
    const BLOCKS: usize = 200;
    let host = TestHost::new();
    let _daemon = host.serve_with_disk("1MiB", "32MiB", &[]);
    let whole = Engine::attach(&host.socket(), BLOCKS, PAGE_BYTES);
    let namespace =
        Namespace { shard_bytes: vec![PAGE_BYTES as u32; 2], ..whole.namespace.clone() };
    let ranks = [0, 1].map(|shard| {
        let memory = Arc::new(Memory::anonymous(BLOCKS * PAGE_BYTES).unwrap());
        let layout = Layout::layered(&memory, 1, PAGE_BYTES).unwrap();
        let worker = Worker::new(&host.socket(), "rank".into(), NonZeroUsize::MIN).unwrap();
        worker.client().attached(TIMEOUT).unwrap();
        (
            (worker, Part::chained(shard, layout)),
            memory,
            whole.contents(&whole.keys(10 + shard, BLOCKS)),
        )
    });
    let keys = whole.keys(1, BLOCKS);
    // The blocks are stored a few at a time, as an engine stores them.
    let run = |direction, blocks: std::ops::Range<usize>| {
        let job =
            Job { namespace: namespace.clone(), ..whole.job(direction, &keys, blocks.clone()) };
        for ((worker, part), ..) in &ranks {
            worker.submit([Job { part: Arc::clone(part), ..job.clone() }]);
        }
        for ((worker, _), ..) in &ranks {
            assert_eq!(worker.take_outcomes(TIMEOUT)[0].blocks, Ok(blocks.len()), "{blocks:?}");
        }
    };
    ranks.iter().for_each(|(_, memory, bytes)| memory.write(0, bytes));
    (0..BLOCKS).step_by(10).for_each(|start| run(Direction::Store, start..start + 10));
    host.wait_for_disk();
    ranks.iter().for_each(|(_, memory, bytes)| memory.write(0, &vec![0; bytes.len()]));
    run(Direction::Load, 0..BLOCKS);
    assert!(
        ranks.iter().all(|(_, memory, bytes)| memory.download(0, bytes.len()).unwrap() == *bytes)
    );
}

#[test]
fn a_flipped_torn_or_truncated_block_is_a_miss_and_can_be_stored_again() {
    type Damage = fn(&File);
    const THIRD: u64 = 2 * PAGE_BYTES as u64;
    let cases: [(&str, Damage, usize); 6] = [
        ("data", |file| file.write_all_at(b"?", THIRD + 77).unwrap(), 2),
        ("data", |file| file.write_all_at(&[0; 4096], THIRD + 4096).unwrap(), 2),
        ("data", |file| file.set_len(THIRD + 100).unwrap(), 2),
        ("index", |file| file.write_all_at(b"?", 4096 + 2 * 64 + 33).unwrap(), 2),
        ("index", |file| file.set_len(4096 + 2 * 64 + 9).unwrap(), 2),
        ("index", |file| file.write_all_at(b"?", 50).unwrap(), 0),
    ];
    for (turn, (kind, damage, whole)) in cases.into_iter().enumerate() {
        let host = TestHost::new();
        let (engine, path) = (stored_and_killed(&host), format!("disk/kvcache-00000000.{kind}"));
        damage(&File::options().write(true).open(host.file(&path)).unwrap());
        let (daemon, keys) = (restart(&host, &engine), engine.keys(1, 8));
        assert_eq!((engine.load(&keys), engine.search(&keys)), (Ok(whole), Ok(whole)), "{turn}");
        assert_eq!(engine.store(&keys), Ok(8));
        host.wait_for_disk();
        drop(daemon);
        let _daemon = restart(&host, &engine);
        assert_eq!(engine.load(&keys), Ok(8), "{turn}");
    }
}

#[test]
fn a_directory_in_use_or_of_a_newer_version_is_refused_untouched() {
    let (host, other) = (TestHost::new(), TestHost::new());
    let engine = stored_and_killed(&host);
    let refused = |cause: &str| {
        let before = files(&host.file("disk"));
        let mut serve = other.command(&["serve", "--dram=1MiB", "--disk-size=64KiB", "--disk"]);
        let message = refusal(serve.arg(host.file("disk")));
        assert!(message.contains(cause), "{message}");
        assert!(files(&host.file("disk")) == before);
    };
    let daemon = restart(&host, &engine);
    refused("in use by another daemon");
    drop(daemon);
    fs::write(host.file("disk/kvcache-format"), "3\n").unwrap();
    refused("format version 3");
}

#[test]
#[ignore = "needs user namespaces: make test-rust"]
fn in_namespaces_a_tier_fits_the_room_that_a_neighbour_leaves_and_grows_again() {
    let host = TestHost::new();
    let in_own_mounts = |script: &str| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
        command.current_dir(host.file("")).env("KVCACHE_SOCKET", host.socket());
        command
    };
    fs::create_dir(host.file("small")).unwrap();
    let script = r#"mount -t tmpfs -o size=8m none small && head -c 7m /dev/zero > small/neighbour && exec "$@""#;
    let flags = ["serve", "--dram=256KiB", "--disk=small/disk", "--disk-size=6MiB"];
    let daemon = host.start(in_own_mounts(script).arg(env!("CARGO_BIN_EXE_kvcache")).args(flags));
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    let mut prompts = (0..).map(|prompt| engine.keys(prompt, 8)).inspect(|keys| {
        assert_eq!(engine.store(keys), Ok(8));
        host.wait_for_disk();
    });
    let stored: Vec<_> = prompts.by_ref().take(20).collect();
    // DRAM has room for only two of these prompts, so this one comes from the disk.
    assert_eq!((engine.search(&stored[15]), engine.load(&stored[15])), (Ok(8), Ok(8)));
    assert!(host.number("/tiers/disk/loaded_bytes") > 0);
    assert!(host.number("/tiers/disk/capacity_bytes") < 1 << 20);
    assert!(host.log().contains("No space left"), "{}", host.log());

    fs::remove_file(format!("/proc/{}/cwd/small/neighbour", daemon.0.id())).unwrap();
    eventually(|| prompts.next().is_some() && host.number("/tiers/disk/blocks") > 200);
    assert_eq!(host.number("/tiers/disk/capacity_bytes"), 6 << 20);
}

#[test]
fn a_disk_that_refuses_writes_is_still_read_and_is_written_again_afterwards() {
    let host = TestHost::new();
    let engine = stored_and_killed(&host);
    let daemon = restart(&host, &engine);
    // Writes past this offset fail. Every new slot lies past it, but the log's end does not yet.
    daemon.limit_files(Some(8 * PAGE_BYTES as u64));
    assert_eq!(engine.store(&engine.keys(2, 8)), Ok(8));
    eventually(|| host.log().contains("it takes no writes"));
    assert_eq!(
        (engine.search(&engine.keys(1, 8)), engine.load(&engine.keys(1, 8))),
        (Ok(8), Ok(8))
    );
    daemon.limit_files(None);
    eventually(|| {
        engine.search(&engine.keys(2, 8)).is_ok() && host.number("/tiers/disk/blocks") == 16
    });
    assert_eq!(host.status().unwrap()["tiers"]["disk"]["fault"], "");
}

#[test]
fn blocks_whose_parents_the_disk_has_lost_are_written_after_them() {
    let host = TestHost::new();
    let daemon = host.serve_with_disk("16MiB", "1MiB", &[]);
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    let keys = engine.keys(0, 8);
    assert_eq!(engine.store(&keys[..4]), Ok(4));
    (1..20).for_each(|prompt| assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8)));
    host.wait_for_disk();
    // No lookup precedes this store, since a hit would have the prompt's start written again.
    assert_eq!(engine.store(&keys), Ok(8));
    host.wait_for_disk();
    assert_eq!(host.number("/tiers/disk/dropped_blocks"), 0);
    drop(daemon);
    let _daemon = restart(&host, &engine);
    assert_eq!((engine.search(&keys), engine.load(&keys)), (Ok(8), Ok(8)));
}

#[test]
fn stopping_says_how_many_blocks_were_not_written() {
    let host = TestHost::new();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let remote = format!("--remote=valkey://{closed}");
    let mut daemon = host.start(&mut host.command(&["serve", "--dram=1MiB", &remote]));
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    eventually(|| host.log().contains("serving without the remote tier"));
    assert_eq!(engine.store(&engine.keys(1, 8)), Ok(8));
    daemon.signal(Signal::TERM);
    assert!(daemon.0.wait().unwrap().success());
    assert!(host.log().contains("8 blocks not written to the remote tier"), "{}", host.log());
}

#[test]
fn a_full_tier_keeps_to_its_size_and_gives_up_what_was_used_longest_ago() {
    let host = TestHost::new();
    let _daemon = host.serve_with_disk("256KiB", "1MiB", &["--policy=lru"]);
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    for prompt in 0..20 {
        assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8));
        host.wait_for_disk();
        assert_eq!(
            (engine.search(&engine.keys(0, 8)), engine.load(&engine.keys(0, 8))),
            (Ok(8), Ok(8))
        );
    }
    assert_eq!(
        (engine.search(&engine.keys(1, 8)), engine.load(&engine.keys(16, 8))),
        (Ok(0), Ok(8))
    );
    assert!(files(&host.file("disk")).values().map(Vec::len).sum::<usize>() <= (1 << 20) + 2);
}

#[test]
fn stopping_by_signal_finishes_the_writes() {
    let host = TestHost::new();
    let mut daemon = host.serve_with_disk("64MiB", "64MiB", &[]);
    let engine = Engine::attach(&host.socket(), 1500, 4096);
    assert_eq!(engine.store(&engine.keys(1, 1500)), Ok(1500));
    daemon.signal(Signal::TERM);
    assert!(daemon.0.wait().unwrap().success());
    let _daemon = host.serve_with_disk("1MiB", "64MiB", &[]);
    assert_eq!(host.number("/tiers/disk/blocks"), 1500);
}

#[test]
fn a_hundred_kills_while_writing_leave_no_wrong_or_torn_block() {
    kill_while_writing(100, |_| "off");
}

#[test]
fn kills_while_compressed_and_raw_blocks_replace_each_other_leave_no_wrong_or_torn_block() {
    kill_while_writing(60, |turn| if turn % 5 == 0 { "off" } else { "on" });
}

fn kill_while_writing(kills: usize, compression: fn(usize) -> &'static str) {
    const BLOCKS: usize = 24;
    let (host, mut random) = (TestHost::new(), StdRng::seed_from_u64(7));
    let (mut next_prompt, mut loaded, mut cut_short) = (0, 0, 0);
    for turn in 0..kills {
        // The tier is small, so that most writes replace a block.
        let daemon = host.serve_with_disk("1MiB", "2MiB", &["--compression", compression(turn)]);
        let engine = Engine::attach(&host.socket(), BLOCKS, PAGE_BYTES);
        for prompt in next_prompt.max(4) - 4..next_prompt {
            let keys = engine.keys(prompt, BLOCKS);
            let found = engine.search(&keys).unwrap();
            assert_eq!(engine.load(&keys[..found]), Ok(found));
            loaded += found;
            cut_short += usize::from(found < BLOCKS && prompt + 1 == next_prompt);
        }
        assert_eq!(host.number("/tiers/disk/corrupt_blocks"), 0);
        for _ in 0..random.random_range(1..=3) {
            assert_eq!(engine.store(&engine.keys(next_prompt, BLOCKS)), Ok(BLOCKS));
            next_prompt += 1;
        }
        std::thread::sleep(Duration::from_micros(1 << random.random_range(4..14)));
        drop(daemon);
    }
    assert!(loaded > 100 && cut_short > 0, "{loaded} blocks loaded, {cut_short} writes cut short");
}

/// Never regenerate these files: they stand for what users have on their disks.
#[test]
fn the_directories_that_each_format_version_wrote_still_open_whole() {
    assert_eq!(open_whole("tests/disk-v1", [("first", 4096), ("second", 96)]), 1.0);
    // The first model's blocks are compressed, and the second's are in slots.
    assert!(open_whole("tests/disk-v2", [("first", 16_384), ("second", 96)]) > 1.0);
}

/// Returns the ratio of compression.
fn open_whole(fixture: &str, models: [(&str, usize); 2]) -> f64 {
    let host = TestHost::new();
    fs::create_dir(host.file("disk")).unwrap();
    for (path, bytes) in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join(fixture)) {
        fs::write(host.file("disk").join(path.file_name().unwrap()), bytes).unwrap();
    }
    let _daemon = host.serve_with_disk("1MiB", "1MiB", &[]);
    for (model, page_bytes) in models {
        let engine = Engine::attach(&host.socket(), 3, page_bytes).named(model);
        assert_eq!(
            (engine.search(&engine.keys(1, 3)), engine.load(&engine.keys(1, 3))),
            (Ok(3), Ok(3))
        );
    }
    host.disk_ratio()
}
