//! `kvcache migrate`, and LMCache's file as `--config`.

use std::fs;
use std::process::Command;

use serde_json::Value;
use toml::Table;

use crate::support::{TestHost, refusal};

const YAML: &str = "\
chunk_size: 256
local_cpu: True
max_local_cpu_size: 2.5
local_disk: \"file:///mnt/a/,file:///mnt/b/\"
max_local_disk_size: 100
remote_url: redis://ann:hunter2@127.0.0.1:6379
cache_policy: LRU
enable_blending: true
extra_config: {new_key: hunter2}
";

fn migrate(host: &TestHost, yaml: &str) -> Command {
    fs::write(host.file("lmcache.yaml"), yaml).unwrap();
    let mut command = host.command(&["migrate"]);
    command.arg(host.file("lmcache.yaml"));
    command
}

/// Returns the converted settings on one line, without the socket, and the command's whole output.
fn converted(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let mut table: Table = text.parse().unwrap();
    table.remove("socket").unwrap();
    let pairs = table.iter().map(|(key, value)| format!("{key}={}", value.as_str().unwrap()));
    (pairs.collect::<Vec<_>>().join(" "), text)
}

#[test]
fn a_file_is_converted_for_all_workers_and_the_rest_is_listed() {
    let host = TestHost::new();
    let (settings, text) = converted(migrate(&host, YAML).arg("--workers=4"));
    let expected = "disk=/mnt/a/kvcache disk_size=400GiB dram=10GiB policy=lru remote=redis://ann@127.0.0.1:6379";
    assert_eq!(settings, expected);
    for part in ["by 4", "chunk_size: ", "enable_blending: only prefixes", "extra_config.new_key: "]
    {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert!(text.contains("KVCACHE_REMOTE_PASSWORD") && !text.contains("hunter2"));
    let flag = shlex::split(text.lines().last().unwrap().trim_start_matches('#')).unwrap();
    let connector: Value = serde_json::from_str(&flag[1]).unwrap();
    assert_eq!(connector["kv_connector_extra_config"]["socket"].as_str(), host.socket().to_str());

    let variant = format!("\u{feff}---\r\n\r\n{}", YAML.replace('\n', "\r\n"));
    let variant = variant.replace("max_local_cpu_size: 2.5", "Max-Local-CPU-Size: '2.50'");
    assert_eq!(converted(migrate(&host, &variant).arg("--workers=4")).0, expected);
    let (settings, text) = converted(&mut migrate(&host, "local_disk: null"));
    assert!(settings == "dram=5GiB" && text.contains("1 worker was assumed"), "{text}");
}

#[test]
fn variables_override_the_file_that_one_of_them_names() {
    let host = TestHost::new();
    fs::write(host.file("named"), "max_local_cpu_size: 1\ncache_policy: LRU").unwrap();
    let mut command = host.command(&["migrate", "--show-secrets"]);
    command.env("LMCACHE_CONFIG_FILE", host.file("named")).envs([
        ("LMCACHE_MAX_LOCAL_CPU_SIZE", "0.5"),
        ("LMCACHE_REMOTE_URL", "valkey://127.0.0.1:1"),
        ("LMCACHE_EXTRA_CONFIG", r#"{"valkey_password":"a/b%","tls_enable":true}"#),
        ("LMCACHE_USE_LAYERWISE", "True"),
    ]);
    let (settings, text) = converted(&mut command);
    assert_eq!(settings, "dram=512MiB policy=lru remote=valkeys://:a%2Fb%25@127.0.0.1:1");
    assert!(text.contains("LMCACHE_USE_LAYERWISE: "), "{text}");
}

/// Nothing connects to these URLs: they are only printed.
#[test]
fn each_form_of_remote_url_is_converted_or_explained() {
    let host = TestHost::new();
    let keys = "s3_region: r1, aws_access_key_id: id, aws_secret_access_key: hunter2";
    for (url, extra, expected) in [
        ("resp://h:1", "password: hunter2", "remote = \"redis://h:1\""),
        ("redis-cluster://:hunter2@h:1,i:2", "", "remote = \"redis://h:1\""),
        ("valkey://h:1", "valkey_database: 3", "remote = \"valkey://h:1/3\""),
        ("s3://a.b.s3.r1.amazonaws.com", keys, "remote = \"s3://a.b?region=r1\""),
        ("s3://b.localhost:9", "disable_tls: true", "\"s3://b?endpoint=http://localhost:9\""),
        ("s3://127.0.0.1:9", keys, "remote_url: it names no bucket"),
        ("redis://h?password=hunter2", "", "remote_url: the remote URL takes no options"),
        ("redis-sentinel://:hunter2@h:1", "", "remote_url: kvcache does not ask Sentinel"),
        ("lm://h:1", "", "remote_url: kvcache's remote stores are"),
    ] {
        let yaml = format!("remote_url: {url}\nextra_config: {{{extra}}}");
        let (_, text) = converted(&mut migrate(&host, &yaml));
        assert!(text.contains(expected) && !text.contains("hunter2"), "{url}: {text}");
    }
}

#[test]
fn a_servers_command_line_is_converted_as_words_or_as_one_string() {
    let host = TestHost::new();
    let line = r#"lmcache server --l1-size-gb 60 --no-l1-use-lazy --eviction-policy=ARC \
        --http-port 9000 --l2-adapter '{"type":"fs_native","base_path":"/d","max_capacity_gb":2048}' \
        --l2-adapter '{"type":"resp","host":"h","port":1,"password":"hunter2"}' \
        --l2-adapter '{"type":"nixl_store"}'"#;
    let words = [vec!["--".into()], shlex::split(line).unwrap()].concat();
    for args in [words, vec![line.into()], vec!["--".into(), line.into()]] {
        let (settings, text) = converted(host.command(&["migrate"]).args(args));
        let expected = "disk=/d/kvcache disk_size=2TiB dram=60GiB http=127.0.0.1:9000";
        assert_eq!(settings, format!("{expected} remote=redis://h:1"));
        for part in ["--no-l1-use-lazy: ", "--eviction-policy: ", "of type nixl_store: "] {
            assert!(text.contains(part) && !text.contains("hunter2"), "{part}: {text}");
        }
    }
}

#[test]
fn a_folder_becomes_the_remote_store_unless_there_is_another() {
    let host = TestHost::new();
    let sized = r#"{"type":"fs","base_path":"/mnt/kv #1","max_capacity_gb":2048}"#;
    let unlimited = r#"{"type":"fs_native","base_path":"/shared/"}"#;
    let store = r#"{"type":"resp","host":"h","port":1}"#;
    let (disk, default) = ("disk=/mnt/kv #1/kvcache disk_size=2TiB", "remote_size=100GiB");
    for (adapters, expected, remark) in [
        (&[sized][..], "remote=file:///mnt/kv%20%231 remote_size=2TiB", "all daemons that share"),
        (&[unlimited], &format!("remote=file:///shared/ {default}"), "had no limit"),
        (&[store, sized], &format!("{disk} remote=redis://h:1"), "Only one daemon"),
        (&[unlimited, store], "remote=redis://h:1", "fs_native: remote is taken"),
        (&[sized, unlimited], &format!("{disk} remote=file:///shared/ {default}"), "Only one"),
        (&[r#"{"type":"fs","base_path":"kv"}"#], "", "fs: it lacks a folder's whole path"),
        (&[r#"{"type":"fs"}"#], "", "fs: it lacks a folder's whole path"),
    ] {
        let flags = adapters.iter().flat_map(|adapter| ["--l2-adapter", adapter]);
        let (settings, text) =
            converted(host.command(&["migrate", "--", "lmcache", "server"]).args(flags));
        assert_eq!(settings, expected);
        assert!(text.contains(remark), "{remark}: {text}");
    }
    for url in ["fs://localhost:0/mnt/kv", "fs:///mnt/kv", "FS://host:0/mnt/kv,/mnt/other"] {
        let mut command = migrate(&host, &format!("remote_url: {url}"));
        let (settings, _) = converted(command.arg("--workers=2"));
        assert_eq!(settings, format!("dram=10GiB remote=file:///mnt/kv {default}"));
    }
}

#[test]
fn two_daemons_start_on_the_folder_that_lmcache_shared() {
    let hosts = [TestHost::new(), TestHost::new()];
    let shared = hosts[0].file("shared folder");
    fs::create_dir(&shared).unwrap();
    let yaml = format!("max_local_cpu_size: 0.015625\nremote_url: fs://h:0{}", shared.display());
    let _daemons = hosts.each_ref().map(|host| {
        fs::write(host.file("kvcache.toml"), converted(&mut migrate(host, &yaml)).1).unwrap();
        let daemon =
            host.start(host.command(&["serve", "--config"]).arg(host.file("kvcache.toml")));
        assert!(host.status().unwrap()["tiers"]["remote"].is_object());
        daemon
    });
}

#[test]
fn what_cannot_be_read_is_refused_with_the_cause() {
    let host = TestHost::new();
    for (yaml, cause) in [
        ("max_local_cpu_sise: 9", "did you mean max_local_cpu_size?"),
        ("max_local_cpu_size: 1,5", "a number of GiB"),
        ("max_local_cpu_size: -1", "a number of GiB"),
        ("dram: 64GiB", "write it in TOML"),
        ("kind: ConfigMap", "none of LMCache's keys"),
        ("- local_cpu", "one mapping"),
        ("local_cpu: true\nremote_url: \"redis://:hunter2@h", "line 2 is not valid YAML"),
        ("a: &a [1]\nb: [*a, *a]", "line 2 has an alias"),
        (&"- ".repeat(9999), "nested"),
    ] {
        let message = refusal(&mut migrate(&host, yaml));
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    for (args, cause) in [
        ("migrate", "nothing to convert"),
        ("migrate -- vllm serve", "must be `lmcache server"),
        ("migrate -- lmcache server --l1-size-g 1", "did you mean --l1-size-gb?"),
        ("migrate -- lmcache server --l2-adapter {", "not a JSON object"),
    ] {
        assert!(refusal(host.command(&[]).args(args.split(' '))).contains(cause), "{args}");
    }
}

#[test]
fn the_daemon_takes_the_printed_file_or_lmcaches_own() {
    let host = TestHost::new();
    let (_, text) = converted(&mut migrate(&host, "max_local_cpu_size: 0.015625\nchunk_size: 8"));
    fs::write(host.file("kvcache.toml"), text).unwrap();
    fs::copy(host.file("lmcache.yaml"), host.file("plain")).unwrap();
    for file in ["kvcache.toml", "lmcache.yaml", "plain"] {
        let _daemon = host.start(host.command(&["serve", "--config"]).arg(host.file(file)));
        assert_eq!(host.status().unwrap()["tiers"]["dram"]["capacity_bytes"], 16 << 20);
        assert_eq!(host.log().contains("left out chunk_size: "), file != "kvcache.toml");
    }
}
