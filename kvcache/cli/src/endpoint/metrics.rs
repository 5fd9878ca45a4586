//! Reads the size of vLLM's own cache from its metrics.

/// vLLM has one such series for each data-parallel replica, with its settings as labels.
const SERIES: &str = "vllm:cache_config_info{";

pub fn cache_tokens(metrics: &str) -> Option<u64> {
    let replicas = metrics.lines().filter_map(|line| line.strip_prefix(SERIES));
    let sizes: Vec<_> = replicas.map(replica_tokens).collect::<Option<_>>()?;
    sizes.into_iter().reduce(u64::saturating_add).filter(|&tokens| tokens > 0)
}

fn replica_tokens(labels: &str) -> Option<u64> {
    let number = |name: &str| {
        let value =
            labels.split(',').find_map(|label| label.strip_prefix(name)?.strip_prefix("=\""))?;
        value.split('"').next()?.parse::<u64>().ok()
    };
    // Only later releases give the size in tokens, which allows for a hybrid model's groups.
    number("kv_cache_size_tokens")
        .or_else(|| number("num_gpu_blocks")?.checked_mul(number("block_size")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_add_up_and_an_unknown_size_is_unknown() {
        let old = r#"vllm:cache_config_info{block_size="16",mamba_block_size="9",num_gpu_blocks="10",num_gpu_blocks_override="None"} 1.0"#;
        let new = r#"vllm:cache_config_info{block_size="16",kv_cache_size_tokens="70",num_gpu_blocks="10"} 1.0"#;
        assert_eq!(cache_tokens(&format!("# HELP\n{old}\n{new}\n")), Some(230));
        assert_eq!(cache_tokens(&old.replace("\"10\"", "\"None\"")), None);
        assert_eq!(cache_tokens("up 1"), None);
    }
}
