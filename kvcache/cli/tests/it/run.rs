//! `kvcache run`, with a shell script for an engine.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Process, TestHost, eventually, refusal};

fn run_script(host: &TestHost, script: &str) -> Command {
    let mut command = host.command(&["run", "--dram", "1MiB", "--", "sh", "-c", script, "engine"]);
    command.env("KVCACHE", env!("CARGO_BIN_EXE_kvcache")).stderr(Stdio::null());
    command
}

/// Returns once the script runs. It ends when its standard input closes, if not before.
fn start(host: &TestHost, script: &str) -> Process {
    let run = run_script(host, &format!("{script}; echo ready; read line"));
    // The tests themselves may be running under nohup.
    let mut command = Command::new("env");
    command.arg("--default-signal").arg(run.get_program()).args(run.get_args());
    command.envs(run.get_envs().map(|(name, value)| (name, value.unwrap()))).stderr(Stdio::null());
    let mut run = Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    BufReader::new(run.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    run
}

#[test]
fn the_engine_gets_a_daemon_and_the_settings_and_its_status_is_returned() {
    let host = TestHost::new();
    let script = r#""$KVCACHE" status > /dev/null && [ "$1" = --kv-transfer-config ] && printf %s "$2"; exit 7"#;
    let output = run_script(&host, script).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    let expected = json!({
        "kv_connector": "KVCacheConnector",
        "kv_connector_module_path": "kvcache_connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"socket": host.socket()},
    });
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), expected);
    assert!(!host.socket().exists());
}

#[test]
fn a_setting_that_would_stop_vllm_is_named_before_it_starts() {
    let host = TestHost::new();
    let mut command = run_script(&host, "echo started >&2");
    command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True").stderr(Stdio::piped());
    let log = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(log.split_once("started\n").unwrap().0.contains("--enable-cumem-allocator"), "{log}");
}

#[test]
fn a_daemon_that_was_there_before_is_used_and_left_running() {
    let host = TestHost::new();
    let _daemon = host.serve("2MiB");
    assert!(run_script(&host, "true").status().unwrap().success());
    assert_eq!(host.status().unwrap()["tiers"]["dram"]["capacity_bytes"], 2 << 20);
}

#[test]
fn signals_reach_the_engine_while_the_daemon_still_serves() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let host = TestHost::new();
        let trap = r#"trap '"$KVCACHE" status > /dev/null && exit 42' TERM INT HUP"#;
        let mut run = start(&host, trap);
        let _keep_open = run.0.stdin.take();
        // A shell can miss a signal that comes just before it blocks in `read`.
        std::thread::sleep(std::time::Duration::from_millis(200));
        run.signal(signal);
        eventually(|| run.0.try_wait().unwrap().is_some());
        assert_eq!(run.0.wait().unwrap().code(), Some(42));
        assert!(!host.socket().exists());
    }
}

#[test]
fn under_nohup_a_hang_up_ends_nothing() {
    let host = TestHost::new();
    let run = run_script(&host, "kill -HUP $PPID $$; sleep 0.2; exit 7");
    let mut nohup = Command::new("nohup");
    nohup.arg(run.get_program()).args(run.get_args()).env("KVCACHE_SOCKET", host.socket());
    assert_eq!(nohup.output().unwrap().status.code(), Some(7));
}

#[test]
fn the_engine_gets_a_cpu_cache_size_unless_it_has_its_own() {
    const VARIABLE: &str = "VLLM_CPU_KVCACHE_SPACE";
    let host = TestHost::new();
    let script = || run_script(&host, &format!("printf %s ${VARIABLE}"));
    let size = |command: &mut Command| String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(size(script().env_remove(VARIABLE)).parse::<u32>().unwrap() >= 1);
    assert_eq!(size(script().env(VARIABLE, "777")), "777");
    assert_eq!(size(script().env_remove(VARIABLE).arg("--gpu_memory_utilization=0.5")), "");
}

#[test]
fn the_daemon_does_not_outlive_a_killed_run() {
    let host = TestHost::new();
    let run = start(&host, "true");
    assert!(host.status().is_some());
    drop(run);
    eventually(|| !host.socket().exists());
}

#[test]
fn a_command_that_cannot_start_is_named_and_leaves_no_daemon() {
    let host = TestHost::new();
    let message = refusal(&mut host.command(&["run", "--dram", "1MiB", "--", "no-such-engine"]));
    assert!(message.contains("cannot run \"no-such-engine\""), "{message}");
    assert!(!host.socket().exists());
    let message = refusal(&mut host.command(&["run", "--dram", "900TiB", "--", "true"]));
    assert!(message.contains("lower --dram"), "{message}");
}
