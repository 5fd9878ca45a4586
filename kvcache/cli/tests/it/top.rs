//! `kvcache top` into a pipe. tests/deploy/test_top.py gives it a terminal.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::metrics::{HOSTILE, hostile_engine, script};
use crate::support::{Process, TestHost, refusal};

#[test]
fn plain_frames_give_a_scripted_runs_totals_and_names_stay_text() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let engine = script(&host);
    let _hostile = hostile_engine(&host, &engine, 1);
    let output = host.command(&["top", "--count=2", "--interval=50ms"]).output().unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text}");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let name = HOSTILE.escape_debug();
    for (part, times) in [
        ("Lookups found 50.0% (12 of 24 blocks). Loaded: 48 KiB. Stored: 32 KiB.", 2),
        ("Prefill saved (estimate): 1.5 s, by loading 192 tokens.", 2),
        ("dram 3.1% 32 KiB 1 MiB 50.0% - - - ", 1),
        ("dram 3.1% 32 KiB 1 MiB 50.0% - 0 B/s 0 B/s ", 1),
        ("lookup 3 ", 2),
        ("0 32 KiB - 128 0 m ", 2),
        (&format!("{} {name} {name}", std::process::id()), 2),
    ] {
        assert_eq!(words.matches(part).count(), times, "{part} in\n{text}");
    }
}

#[test]
fn it_outlasts_a_restart_and_ends_with_its_reader() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let mut command = host.command(&["top", "--interval=0.05"]);
    let mut top = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    // Bounded, so that a line which never comes fails the test.
    let mut lines = BufReader::new(top.0.stdout.take().unwrap()).lines().take(5000);
    let mut shows = |part: &str| lines.any(|line| line.unwrap().contains(part));
    assert!(shows("1 MiB"));
    drop(daemon);
    assert!(shows("The daemon is not answering"));
    let _daemon = host.serve("2MiB");
    assert!(shows("2 MiB"));
    drop(lines);
    assert!(top.0.wait().unwrap().success());
}

#[test]
fn no_daemon_and_bad_flags_are_refused() {
    let host = TestHost::new();
    assert!(refusal(&mut host.command(&["top"])).contains("kvcache.sock"));
    for interval in ["0", "-1", "nan", "1e99", "soon"] {
        let message = refusal(&mut host.command(&["top", &format!("--interval={interval}")]));
        assert!(message.contains("at least 50ms"), "{message}");
    }
    assert!(refusal(&mut host.command(&["top", "--count=0"])).contains("--count"));
}
