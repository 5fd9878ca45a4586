# MODEL=Qwen/Qwen3-8B DRAM=64GiB docker compose -f deploy/compose/rocm.yaml up --build
name: kvcache

services:
  kvcache:
    extends: {file: base.yaml, service: kvcache}

  vllm:
    extends: {file: base.yaml, service: vllm}
    build:
      args:
        ENGINE_IMAGE: ${ENGINE_IMAGE:-docker.io/vllm/vllm-openai-rocm:v0.36.0}
    ulimits:
      memlock: -1
    environment:
      # Without this, the connector's streams may share a hardware queue with the model's.
      GPU_MAX_HW_QUEUES: "8"
    # vLLM asks for these on ROCm. The connector adds none.
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]
    cap_add: [SYS_PTRACE]
    security_opt: ["seccomp=unconfined"]

volumes:
  socket:
  models:
