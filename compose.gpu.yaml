# docker compose -f compose.yaml -f compose.gpu.yaml up
# Each worker owns one card. Add `--profile two-gpus` for a second, and copy it for more.
x-gpu-worker: &gpu-worker
  build: {target: worker-cuda}
  image: tokenway-worker-cuda
  pull_policy: build
  command:
    - worker
    - ${TOKENWAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --host=0.0.0.0
    - --extra-engine-args=/etc/tokenway/engine-args.json
    - --device=cuda

services:
  worker:
    <<: *gpu-worker
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-1:
    <<: *gpu-worker
    extends: {file: compose.yaml, service: worker}
    profiles: [two-gpus]
    networks: {default: {aliases: [worker]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
