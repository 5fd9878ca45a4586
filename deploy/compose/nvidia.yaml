# MODEL=Qwen/Qwen3-8B DRAM=64GiB docker compose -f deploy/compose/nvidia.yaml up --build
name: kvcache

services:
  kvcache:
    extends: {file: base.yaml, service: kvcache}

  vllm:
    extends: {file: base.yaml, service: vllm}
    build:
      args:
        ENGINE_IMAGE: ${ENGINE_IMAGE:-docker.io/vllm/vllm-openai:v0.36.0}
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  socket:
  models:
