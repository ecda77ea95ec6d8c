# docker compose -f compose.yaml -f compose.gpu.yaml up
# Each worker owns one card. Add `--profile two-gpus` for a second, and copy it for more.
services:
  worker:
    build: {target: worker-cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  worker-1:
    extends: {file: compose.yaml, service: worker}
    profiles: [two-gpus]
    build: {target: worker-cuda}
    networks: {default: {aliases: [worker]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
