//! What the command says about itself.

use std::process::Command;

use crate::support::kvcache;

fn text(args: &[&str]) -> String {
    let output = kvcache(args).env("KVCACHE_REMOTE", "redis://:hunter2@127.0.0.1:1").output();
    let output = output.unwrap();
    assert!(output.status.success(), "{args:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_settings_page_is_current() {
    assert!(
        text(&["settings-page"]) == include_str!("../../../../docs/reference/settings.md"),
        "run: cargo run -p kvcache-sidecar -- settings-page > docs/reference/settings.md"
    );
}

#[test]
fn help_has_examples_and_no_secret() {
    let commands = "serve,run,status,plan,plan replay,doctor,bench,bench bandwidth,bench lookup,\
                    migrate,completions,models,clear,pin,prefetch,quota,resize,warm,pins,unpin,bench serve,";
    for command in commands.split(',') {
        let help = text(&command.split_whitespace().chain(["--help"]).collect::<Vec<_>>());
        assert!(help.contains(&format!("Examples:\n  kvcache {command}")), "{help}");
        assert!(!help.contains("hunter2"));
    }
}

#[test]
fn completions_know_the_flags() {
    for shell in ["zsh", "fish"] {
        assert!(text(&["completions", shell]).contains("disk-size"));
    }
    let ask = r#"COMP_WORDS=(kvcache serve --disk-s); COMP_CWORD=2
        _kvcache kvcache --disk-s serve; printf %s "${COMPREPLY[@]}""#;
    let script = text(&["completions", "bash"]) + ask;
    assert_eq!(Command::new("bash").args(["-c", &script]).output().unwrap().stdout, b"--disk-size");
}
