//! Finds vLLM settings that conflict with any KV connector: vLLM then refuses to start, or picks
//! another attention backend.
//!
//! These conflicts exist from vLLM 0.30 on, and not in 0.19.

use crate::engine_command::EngineArgs;

const ALLOCATOR_VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
const BACKENDS_WITHOUT_CONNECTORS: [&str; 2] = ["ROCM_ATTN", "ROCM_RDNA_ATTN"];

#[derive(Debug)]
pub struct Conflict {
    pub stops_vllm: bool,
    pub detail: String,
    pub remedy: &'static str,
}

/// The conflicts in `args` and in this process's environment, which the engine inherits.
pub fn find(args: &EngineArgs, on_amd: bool) -> Vec<Conflict> {
    find_with(args, &std::env::var(ALLOCATOR_VARIABLE).unwrap_or_default(), on_amd)
}

fn find_with(args: &EngineArgs, allocator: &str, on_amd: bool) -> Vec<Conflict> {
    let stop = |cause: &str, remedy| Conflict {
        stops_vllm: true,
        detail: format!("vLLM 0.30 and later do not start with {cause} beside a KV connector"),
        remedy,
    };
    let mut found = Vec::new();
    let has_own_allocator = args.has("--enable-cumem-allocator") || args.has("--enable-sleep-mode");
    if allocator.contains("expandable_segments:True") && !has_own_allocator {
        found.push(stop(
            &format!("{ALLOCATOR_VARIABLE}=expandable_segments:True"),
            "unset it, or give vLLM --enable-cumem-allocator",
        ));
    }
    if args.has("--use-replayssm") {
        found.push(stop("--use-replayssm", "leave that flag out"));
    }
    match args.attention_backend() {
        Some(name) if BACKENDS_WITHOUT_CONNECTORS.contains(&name.as_str()) => found.push(stop(
            &format!("the {name} backend"),
            "give vLLM another --attention-backend, such as TRITON_ATTN",
        )),
        None if on_amd => found.push(Conflict {
            stops_vllm: false,
            detail:
                "beside a KV connector, vLLM 0.30 and later take AITER's or Triton's attention \
                     backend in place of ROCM_ATTN, their default on AMD"
                    .into(),
            remedy: "choose one with --attention-backend, and compare speeds on the same one",
        }),
        _ => {}
    }
    found
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::*;

    fn details(command: &str, allocator: &str, on_amd: bool) -> String {
        let args: Vec<_> = command.split(' ').map(OsString::from).collect();
        let found = find_with(&EngineArgs::parse(&args).unwrap(), allocator, on_amd);
        found.into_iter().map(|conflict| conflict.detail).collect()
    }

    #[test]
    fn expandable_segments_conflict_unless_vllm_has_its_own_allocator() {
        let expandable = "max_split_size_mb:64,expandable_segments:True";
        assert!(details("serve m", expandable, false).contains("expandable_segments"));
        assert_eq!(details("serve m --enable_sleep_mode", expandable, false), "");
        assert_eq!(details("serve m", "expandable_segments:False", false), "");
    }

    #[test]
    fn a_backend_that_takes_no_connector_is_found_in_every_spelling() {
        for flag in [
            "--attention-backend ROCM_ATTN",
            "--attention_backend=rocm_attn",
            "--attention-config.backend ROCM_ATTN",
            r#"-ac {"backend":"ROCM_ATTN"}"#,
        ] {
            assert!(details(flag, "", true).contains("do not start with the ROCM_ATTN"), "{flag}");
        }
    }

    #[test]
    fn on_amd_a_backend_that_is_left_to_vllm_changes() {
        assert!(details("serve m", "", true).contains("in place of ROCM_ATTN"));
        assert!(details("serve m --attention-backend auto", "", true).contains("in place of"));
        assert_eq!(details("serve m --attention-backend TRITON_ATTN", "", true), "");
        assert_eq!(details("serve m", "", false), "");
    }
}
