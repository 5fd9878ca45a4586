//! Flags, variables and files.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{TestHost, eventually, json, kvcache, refusal};

const SECRET: &str = "hunter2";

fn write(host: &TestHost, text: impl AsRef<[u8]>) -> PathBuf {
    fs::write(host.file("config.toml"), text).unwrap();
    host.file("config.toml")
}

fn serve(host: &TestHost, text: impl AsRef<[u8]>) -> Command {
    let mut command = host.command(&["serve", "--config"]);
    command.arg(write(host, text));
    command
}

/// Starts a daemon with `command`, and returns its pool's size in MiB and its policy.
fn outcome(host: &TestHost, command: &mut Command) -> String {
    let _daemon = host.start(command);
    let status = host.status().unwrap();
    let mib = status["tiers"]["dram"]["capacity_bytes"].as_u64().unwrap() >> 20;
    format!("{mib} {}", status["eviction"]["policy"].as_str().unwrap())
}

/// Standard output and standard error.
fn output(command: &mut Command) -> [String; 2] {
    let output = command.output().unwrap();
    let texts = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{}", texts[1]);
    texts
}

#[test]
fn a_flag_is_over_a_variable_and_that_is_over_the_file() {
    let host = TestHost::new();
    let command = || serve(&host, "dram = '1MiB'\npolicy = 'lru'");
    assert_eq!(outcome(&host, command().env("KVCACHE_DRAM", "")), "1 lru");
    assert_eq!(outcome(&host, command().env("KVCACHE_DRAM", "2MiB")), "2 lru");
    assert_eq!(outcome(&host, command().env("KVCACHE_DRAM", "2MiB").arg("--dram=3MiB")), "3 lru");
}

#[test]
fn a_takeover_changes_only_what_some_source_gives() {
    let host = TestHost::new();
    let mut old = host.start(&mut serve(&host, "dram = '2MiB'"));
    let _new = host.start(serve(&host, "policy = 'lru'").env("KVCACHE_TAKEOVER", "True"));
    eventually(|| old.0.try_wait().unwrap().is_some());
    eventually(|| host.status().is_some_and(|status| status["eviction"]["policy"] == "lru"));
    assert_eq!(host.status().unwrap()["tiers"]["dram"]["capacity_bytes"], 2 << 20);
}

#[test]
fn ordinary_variants_of_a_file_agree() {
    let host = TestHost::new();
    let text = "\u{feff}\r\n# pool\r\nDRAM = \"2 mib\"\r\n\r\nPolicy='LRU'\r\nlog-format='Text'\r\n\
                hbm = ''\r\nnuma_nodes = []\r\ntakeover = false";
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        assert_eq!(outcome(&host, &mut serve(&host, bytes)), "2 lru");
    }
}

#[test]
fn a_bad_file_is_refused_with_the_place_and_the_cause() {
    let host = TestHost::new();
    for (text, cause) in [
        ("\ndisk_sise = '1G'", "line 2: unknown key \"disk_sise\": did you mean disk_size?"),
        ("colour = 1", "use socket, socket_group, dram"),
        ("dram = 64", "line 1: size \"64\" has no unit"),
        ("dram = 64G", "line 1 is not TOML"),
        ("dram = '1G'\nDRAM = '2G'", "twice"),
        ("dram = ['1G', '2G']", "not a list"),
        ("numa_nodes = [0, 'x']", "numa_nodes in"),
        ("[disk]\nsize = '1G'", "is a table"),
        ("disk_size = '1G'", "needs --disk <DIR> too"),
        ("takeover = 'maybe'", "true or false"),
        ("config = 'other.toml'", "cannot name another"),
        ("remote_password = 'hunter2'", "set KVCACHE_REMOTE_PASSWORD"),
        ("remote = redis://:hunter2@127.0.0.1", "line 1 is not TOML"),
        ("remote = 'ann:hunter2@127.0.0.1'", "must start with valkey://"),
        (&"#".repeat(1 << 20), "over the limit of 64 KiB"),
    ] {
        let message = refusal(&mut serve(&host, text));
        assert!(message.contains(cause) && !message.contains(SECRET), "{message}");
    }
    for (file, cause) in [(host.file("absent"), "No such file"), ("/dev/zero".into(), "limit")] {
        assert!(refusal(host.command(&["serve"]).env("KVCACHE_CONFIG", file)).contains(cause));
    }
    assert!(!host.socket().exists());
}

#[test]
fn bad_flags_are_refused_without_their_secrets() {
    let host = TestHost::new();
    for (flags, cause) in [
        ("--disk=d", "--disk needs --disk-size"),
        ("--hbm-gpus=0", "--hbm-gpus needs --hbm"),
        ("--disk-io=fast", "auto, threads or buffered"),
        ("--remote-connections=1025", "1..=1024"),
        ("--remote-timeout=5", "with its unit"),
        ("--remote=ann:hunter2@127.0.0.1", "must start with valkey://"),
        ("--remote=redis://:hunter2/@127.0.0.1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1", "unexpected argument"),
    ] {
        let message = refusal(&mut host.command(&["serve", flags]));
        assert!(message.contains(cause) && !message.contains(SECRET), "{message}");
    }
}

#[test]
fn only_a_near_miss_of_a_variable_stops_the_daemon() {
    let host = TestHost::new();
    let command = || host.command(&["serve", "--dram=1MiB"]);
    for (name, meant) in [("RAM", "DRAM"), ("DISKSIZE", "DISK_SIZE"), ("HTTP_TOKN", "HTTP_TOKEN")] {
        let message = refusal(command().env(format!("KVCACHE_{name}"), "1"));
        assert!(message.contains(&format!("did you mean KVCACHE_{meant}?")), "{message}");
    }
    assert!(refusal(command().env("KVCACHE_POLICY", "x")).contains("KVCACHE_POLICY: "));
    let unrelated = "PORT HOST SERVICE_HOST SERVICE_PORT_HTTP PORT_9400_TCP HTTP_PORT REMOTE_PORT \
                     DISK_PORT TEST_MARKER BENCH_PROBE";
    let variables = unrelated.split(' ').map(|name| (format!("KVCACHE_{name}"), "tcp://x"));
    assert_eq!(outcome(&host, command().envs(variables)), "1 learned");
}

#[test]
fn status_finds_the_socket_in_the_file() {
    let host = TestHost::new();
    let file = write(&host, format!("socket = {:?}\ndram = '1MiB'", host.socket()));
    let command = |name| {
        let mut command = kvcache(&[name]);
        command.env_remove("KVCACHE_SOCKET").env("KVCACHE_CONFIG", &file);
        command
    };
    let _daemon = host.start(&mut command("serve"));
    assert_eq!(json(&mut command("status")).unwrap()["tiers"]["dram"]["capacity_bytes"], 1 << 20);
    assert!(refusal(command("status").env("KVCACHE_SOCKET", host.file("other"))).contains("other"));
    write(&host, "sockt = 'x'");
    assert!(refusal(&mut command("status")).contains("did you mean socket?"));
}

#[test]
fn a_json_log_has_nothing_else_not_even_the_last_error() {
    let host = TestHost::new();
    let last = |log: String| {
        let lines: Vec<Value> =
            log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        lines.last().map(|line| format!("{} {}", line["level"], line["message"])).unwrap()
    };
    let mut daemon = host.start(&mut serve(&host, "dram = '1MiB'\nlog_format = 'json'"));
    for (dram, cause) in [("1MiB", "is in use"), ("1", "has no unit")] {
        let mut second = serve(&host, format!("dram = '{dram}'\nlog_format = 'json'"));
        let line = last(refusal(&mut second));
        assert!(line.contains("ERROR") && line.contains(cause), "{line}");
    }
    daemon.signal(Signal::TERM);
    daemon.0.wait().unwrap();
    assert!(host.log().contains("SIGTERM") && last(host.log()).contains("INFO"));
    let mut run = host.command(&["run", "--dram=1MiB", "--log-format=json", "--", "true"]);
    let [_, log] = output(&mut run);
    assert!(log.contains("its parent has finished") && last(log).contains("INFO"));
}

#[test]
fn the_signal_of_a_file_size_limit_does_not_end_the_daemon() {
    let host = TestHost::new();
    let mut daemon = host.serve("1MiB");
    daemon.signal(Signal::XFSZ);
    assert!(host.status().is_some());
    daemon.signal(Signal::TERM);
    assert!(daemon.0.wait().unwrap().success());
}

#[test]
fn under_run_the_daemon_gets_the_lower_tiers_and_nobody_sees_the_password() {
    let host = TestHost::new();
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://:{SECRET}@{}", store.local_addr().unwrap());
    let file = write(&host, format!("disk = {:?}\ntakeover = true", host.file("disk")));
    let script = r#"env | grep ^KVCACHE_; "$0" status --json
        for child in $(cat /proc/$PPID/task/*/children); do cat /proc/$child/cmdline; done"#;
    let mut run = host.command(&["run", "--dram=1MiB", "--disk-size=2MiB", "--"]);
    run.args(["sh", "-c", script, env!("CARGO_BIN_EXE_kvcache")]).env("KVCACHE_CONFIG", file);
    run.env("KVCACHE_REMOTE", url).env("KVCACHE_REMOTE_PASSWORD", SECRET);
    let [seen, log] = output(&mut run);
    assert!(seen.contains("\"disk\"") && seen.contains("\"remote\""), "{seen}");
    assert!(!seen.contains(SECRET) && !log.contains(SECRET));

    let _daemon = host.serve("1MiB");
    let [_, log] = output(&mut run);
    for origin in ["--dram ", "--disk-size ", "KVCACHE_REMOTE ", "disk in "] {
        assert!(log.lines().any(|line| line.contains(origin) && line.contains("has no effect")));
    }
    assert!(!log.contains(SECRET));
}

#[test]
fn a_benchmarks_daemon_has_none_of_the_users_settings() {
    let host = TestHost::new();
    let mut bench = host.command(&["bench", "lookup", "--tokens=32", "--samples=30"]);
    bench.args(["--blocks=1024", "--baseline-blocks=1024"]);
    bench
        .env("KVCACHE_CONFIG", host.file("absent"))
        .env("KVCACHE_RECORD_TRACE", host.file("trace"));
    output(bench.env("KVCACHE_RAM", "1"));
    assert!(!host.file("trace").exists());
}

#[test]
fn a_tilde_is_the_home_directory_and_a_variable_is_refused() {
    let host = TestHost::new();
    let home = host.file("home");
    fs::create_dir(&home).unwrap();
    let at_home = |mut command: Command| {
        command.env("HOME", &home).current_dir(host.file(""));
        command
    };
    let settings = "dram = '1MiB'\ndisk_size = '1MiB'\ndisk = ";
    let mut command = at_home(serve(&host, format!("{settings}'~/kvcache'")));
    drop(host.start(command.env("KVCACHE_RECORD_TRACE", "~/trace")));
    assert!(home.join("kvcache/kvcache-format").exists() && home.join("trace").exists());
    let message = refusal(&mut at_home(serve(&host, format!("{settings}'$HOME/kvcache'"))));
    assert!(message.contains("line 3") && message.contains("variable"), "{message}");
    assert!(!host.file("~").exists() && !host.file("$HOME").exists());
}

#[test]
fn every_command_checks_its_paths() {
    let host = TestHost::new();
    for line in
        ["status --socket", "migrate", "plan replay", "pin --tokens", "bench bandwidth --plot"]
    {
        let message = refusal(host.command(&[]).args(line.split(' ')).arg("$HOME/file"));
        assert!(message.contains("has a variable"), "{line}: {message}");
    }
}
