use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use kvcache_transfer::gpu::{DRIVER_VARIABLE, Vendor};
use serde_json::Value;

use crate::fake_gpu::{FakeGpu, VENDORS};
use crate::support::TestHost;

/// Runs the doctor, and returns its findings as "check: level: detail".
fn doctor(command: &mut Command, host: &TestHost) -> Vec<String> {
    findings_of(command.arg("--json"), host)
}

fn findings_of(command: &mut Command, host: &TestHost) -> Vec<String> {
    let output = command.env("PATH", host.file("bin")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().all(|found| found["remedy"].is_null() == (found["level"] == "ok")));
    assert_eq!(output.status.success(), findings.iter().all(|found| found["level"] != "failure"));
    let line =
        |found: &Value| ["check", "level", "detail"].map(|k| found[k].as_str().unwrap()).join(": ");
    findings.iter().map(line).collect()
}

#[track_caller]
fn assert_found(findings: &[String], start: &str) {
    assert!(findings.iter().any(|line| line.starts_with(start)), "{start}: {findings:#?}");
}

#[test]
fn a_host_with_no_gpu_passes_until_something_is_wrong() {
    let host = TestHost::new();
    let run = |flags: &[&str]| {
        let mut command = host.command(&["doctor"]);
        doctor(command.args(flags).env(DRIVER_VARIABLE, host.file("absent")), &host)
    };
    let findings = run(&[]);
    assert!(findings.iter().all(|line| !line.contains(": failure")), "{findings:#?}");
    assert_found(&findings, concat!("kvcache: ok: ", env!("CARGO_PKG_VERSION"), ", on Linux "));
    assert_found(&findings, "socket: ok: no daemon");
    assert_found(&findings, "GPU driver: warning: no GPU driver");

    let _daemon = host.serve("1MiB");
    let findings = run(&["--gpu", "--dram=100TiB"]);
    assert_found(&findings, "socket: ok: a daemon answers");
    assert_found(&findings, "GPU driver: failure");
    assert_found(&findings, "memory limit: failure: a DRAM pool of 100 TiB");
    assert_found(&run(&["--socket", host.file("log").to_str().unwrap()]), "socket: failure");
}

fn with_vllm(version: &str, script: &str) -> TestHost {
    with_engine("vllm", version, script)
}

/// An environment with this engine, whose Python runs `script`.
fn with_engine(name: &str, version: &str, script: &str) -> TestHost {
    let host = TestHost::new();
    let package = format!("lib/python3.12/site-packages/{name}-{version}.dist-info");
    [&package, "bin"].iter().for_each(|folder| fs::create_dir_all(host.file(folder)).unwrap());
    fs::write(host.file("bin").join(name), "").unwrap();
    fs::write(host.file("bin/python3"), format!("#!/bin/sh\n{script}")).unwrap();
    fs::set_permissions(host.file("bin/python3"), fs::Permissions::from_mode(0o755)).unwrap();
    host
}

#[test]
fn a_vllm_that_is_not_known_is_asked_what_it_has() {
    for (version, script, start, end) in [
        ("0.19.1", "exit 1", "vLLM: ok: 0.19.1", "vllm\""),
        ("0.36.0", "exit 1", "vLLM: ok: 0.36.0", "vllm\""),
        ("0.99.0", "exit 0", "vLLM: ok: 0.99.0", "all that the connector needs"),
        ("0.33.1.dev4", "echo lacks a hook; exit 3", "vLLM: failure", "uncached: lacks a hook"),
        ("0.3.2", "echo No module >&2; exit 1", "vLLM: failure", "the connector: No module"),
    ] {
        let host = with_vllm(version, script);
        let findings = doctor(&mut host.command(&["doctor"]), &host);
        let found = findings.iter().any(|line| line.starts_with(start) && line.ends_with(end));
        assert!(found, "{findings:#?}");
    }
}

#[test]
fn sglang_is_checked_and_no_vllm_is_asked_for_beside_it() {
    for (version, start) in [("1.0.1", "SGLang: ok: 1.0.1"), ("0.5.9", "SGLang: warning: 0.5.9")] {
        let host = with_engine("sglang", version, "exit 1");
        let findings = doctor(&mut host.command(&["doctor"]), &host);
        assert_found(&findings, start);
        assert!(!findings.iter().any(|line| line.starts_with("vLLM")), "{findings:#?}");
    }
}

#[test]
fn a_model_gets_the_verdict_of_a_dry_run_with_its_flags_and_the_connector() {
    let answer = r#"echo '{"level": "failure", "detail": "is\u001bodd", "remedy": "wait"}'"#;
    let expected = r#"-m*.dry_run" my model -tp 2 --kv-transfer-config "*KVCacheConnector*"#;
    for (script, finding) in [
        (&*format!("case $* in {expected}) {answer};; esac"), r#"failure: "my model" is odd"#),
        (
            "echo No module >&2; exit 1",
            r#"warning: "my model" was not checked: the dry run ended (exit status: 1): No module"#,
        ),
    ] {
        let host = with_vllm("0.36.0", script);
        let flags = ["doctor", "--json", "--model", "my model", "--", "-tp", "2"];
        assert_found(&findings_of(&mut host.command(&flags), &host), &format!("model: {finding}"));
    }
}

#[test]
fn flags_for_vllm_are_checked_without_a_model() {
    let host = with_vllm("0.36.0", "exit 1");
    let fails = |flag| {
        let mut command = host.command(&["doctor", "--json", "--", flag]);
        command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
        findings_of(&mut command, &host).iter().any(|line| line.contains("settings: failure"))
    };
    assert_eq!([fails("--enforce-eager"), fails("--enable-cumem-allocator")], [true, false]);
}

#[test]
fn what_would_stop_vllm_or_change_its_backend_is_named() {
    let fake = FakeGpu::new(Vendor::Hip);
    let findings = |version| {
        let host = with_vllm(version, "exit 1");
        let mut command = fake.command(&host, &["doctor"]);
        doctor(command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"), &host)
    };
    let newest = findings("0.36.0");
    assert_found(
        &newest,
        "vLLM's settings: failure: vLLM 0.30 and later do not start with PYTORCH",
    );
    assert_found(&newest, "vLLM's settings: warning: beside a KV connector");
    assert!(findings("0.19.0").iter().all(|line| !line.starts_with("vLLM's settings")));
}

#[test]
fn a_sound_gpu_passes_every_proof() {
    for fake in VENDORS.map(FakeGpu::new) {
        let host = TestHost::new();
        let findings = doctor(&mut fake.command(&host, &["doctor", "--gpu"]), &host);
        for check in ["copy paths", "layouts", "stream order", "HBM tier", "daemon kill"] {
            assert_found(&findings, &format!("{check}: ok"));
        }
        assert!(findings.iter().any(|line| line.contains("54 round trips")));
    }
}

#[test]
fn a_gpu_that_ignores_events_and_maps_other_memory_fails() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    fake.set("corrupt-stream_wait", 1).set("corrupt-import", 1).set("corrupt-launch", 1);
    let findings = doctor(&mut fake.command(&host, &["doctor", "--gpu"]), &host);
    for start in
        ["copy paths: warning", "layouts: ok", "stream order: failure", "HBM tier: failure"]
    {
        assert_found(&findings, start);
    }
}
