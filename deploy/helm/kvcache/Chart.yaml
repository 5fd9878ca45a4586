apiVersion: v2
name: kvcache
description: A tiered KV cache for vLLM and SGLang, as a sidecar or one on each node
type: application
keywords: [kv-cache, llm, sglang, vllm]
annotations:
  org.opencontainers.image.licenses: Apache-2.0
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars are on by default from Kubernetes 1.29.
kubeVersion: ">=1.29.0-0"
