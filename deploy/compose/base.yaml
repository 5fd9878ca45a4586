# What nvidia.yaml, rocm.yaml and cpu.yaml share. Start one of those.
services:
  kvcache:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: [RUST_IMAGE, BASE_IMAGE]
    command: [serve, --socket-group=65532, --http=0.0.0.0:9400]
    environment:
      KVCACHE_DRAM: ${DRAM:-16GiB}
      # Without this token, only health checks are answered from outside the container.
      KVCACHE_HTTP_TOKEN:
    ports: ["127.0.0.1:9400:9400"]
    volumes: ["socket:/run/kvcache"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  vllm:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: vllm
      args: [RUST_IMAGE, BASE_IMAGE]
    entrypoint:
      - vllm
      - serve
      - >-
        --kv-transfer-config={"kv_connector": "KVCacheConnector",
        "kv_connector_module_path": "kvcache_connector",
        "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"socket": "/run/kvcache/kvcache.sock"}}
    command: ${MODEL:?set MODEL to the model to serve} ${ENGINE_ARGS:-}
    environment:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["socket:/run/kvcache:ro", "models:/root/.cache"]
    group_add: ["65532"]
    # vLLM's own ranks need /dev/shm. The pool is not in it.
    shm_size: 8gb
    depends_on:
      kvcache:
        condition: service_healthy
    restart: unless-stopped
