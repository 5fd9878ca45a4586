//! Compressed blocks on the disk, through the real daemon. Every load checks its bytes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::{Engine, Process, TestHost};

const PAGE_BYTES: usize = 16 << 10;
const ON: &[&str] = &["--compression=on"];

fn store(host: &TestHost, engine: &Engine, prompt: u32) {
    assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8));
    host.wait_for_disk();
}

/// Lets the process allocate only 128 MiB more. A larger allocation would end it.
fn cap_memory(daemon: &Process) {
    let status = daemon.file("status");
    let line = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
    let kib: u64 = line.trim_end_matches("kB").trim().parse().unwrap();
    let limit = Rlimit { current: Some((kib << 10) + (128 << 20)), maximum: None };
    prlimit(Some(Pid::from_child(&daemon.0)), Resource::Data, limit).unwrap();
}

#[test]
fn status_shows_the_ratio_and_every_mode_and_kind_of_io_reads_compressed_blocks() {
    for (io, page_bytes) in [("auto", PAGE_BYTES), ("threads", 20_032), ("buffered", 20_032)] {
        let host = TestHost::new();
        let daemon = host.serve_with_disk("1MiB", "4MiB", &[ON[0], "--disk-io", io]);
        let engine = Engine::attach(&host.socket(), 8, page_bytes);
        assert_eq!(host.disk_ratio(), 0.0);
        store(&host, &engine, 1);
        let (before, text) =
            (host.disk_ratio(), host.command(&["status"]).output().unwrap().stdout);
        assert!(before > 1.2, "{before}");
        assert!(String::from_utf8(text).unwrap().contains(&format!("Compression: {before:.2}x")));
        drop(daemon);
        let _daemon = host.serve_with_disk("1MiB", "4MiB", &["--compression=off", "--disk-io", io]);
        engine.reattach();
        assert_eq!((engine.load(&engine.keys(1, 8)), host.disk_ratio()), (Ok(8), before), "{io}");
    }
}

#[test]
fn a_takeover_keeps_the_mode_unless_it_names_another() {
    let host = TestHost::new();
    let mut daemon = host.serve_with_disk("1MiB", "4MiB", ON);
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    for (prompt, flags, is_raw) in [(1, &[][..], false), (2, &["--compression=OFF"], true)] {
        let before = host.number("/tiers/disk/used_bytes");
        daemon = host.take_over(daemon, flags);
        store(&host, &engine, prompt);
        let added = host.number("/tiers/disk/used_bytes") - before;
        assert!(added > 0 && (added == 8 * PAGE_BYTES as u64) == is_raw, "{added}");
    }
}

#[test]
fn a_damaged_compressed_block_is_a_miss_under_a_cap_on_memory() {
    // A piece starts with its width and its frame's length. This frame claims to hold 2^40 bytes.
    const HUGE_FRAME: &[u8] = b"\x28\xb5\x2f\xfd\xe0\0\0\0\0\0\x01\0\0";
    // This one claims a window of 2 GiB.
    const HUGE_WINDOW: &[u8] = b"\x28\xb5\x2f\xfd\x00\xa8";
    type Damage = fn(&File, u64) -> std::io::Result<()>;
    let cases: [Damage; 7] = [
        |file, start| file.write_all_at(b"\x09", start),
        |file, start| file.write_all_at(&[0xff; 4], start + 1),
        |file, start| file.write_all_at(HUGE_FRAME, start + 5),
        |file, start| file.write_all_at(HUGE_WINDOW, start + 5),
        |file, start| file.write_all_at(b"????", start + 30),
        |file, start| file.write_all_at(&[0; 4096], start),
        |file, start| file.set_len(start + 10),
    ];
    for (turn, damage) in cases.into_iter().enumerate() {
        let host = TestHost::new();
        let daemon = host.serve_with_disk("1MiB", "4MiB", ON);
        let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
        store(&host, &engine, 1);
        drop(daemon);
        let index = fs::read(host.file("disk/kvcache-00000000.index")).unwrap();
        let mut entries = index[4096..].chunks(64).filter(|entry| *entry != [0; 64]);
        let third_page = u32::from_le_bytes(entries.nth(2).unwrap()[52..56].try_into().unwrap());
        let data = File::options().write(true).open(host.file("disk/kvcache-00000000.data"));
        damage(&data.unwrap(), u64::from(third_page) * 4096).unwrap();

        let (daemon, keys) = (host.serve_with_disk("1MiB", "4MiB", ON), engine.keys(1, 8));
        cap_memory(&daemon);
        engine.reattach();
        assert_eq!((engine.load(&keys), engine.search(&keys)), (Ok(2), Ok(2)), "{turn}");
        store(&host, &engine, 1);
        drop(daemon);
        let _daemon = host.serve_with_disk("1MiB", "4MiB", ON);
        engine.reattach();
        assert_eq!(engine.load(&keys), Ok(8), "{turn}");
    }
}
