# MODEL=Qwen/Qwen3-0.6B DRAM=4GiB docker compose -f deploy/compose/cpu.yaml up --build
name: kvcache

services:
  kvcache:
    extends: {file: base.yaml, service: kvcache}

  vllm:
    extends: {file: base.yaml, service: vllm}
    build:
      args:
        ENGINE_IMAGE: ${ENGINE_IMAGE:-docker.io/vllm/vllm-openai-cpu:v0.36.0}

volumes:
  socket:
  models:
