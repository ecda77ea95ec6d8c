# tokenway serve examples/two-models.yaml
models:
  - name: small
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    engine_args: {max_model_len: 2048}
    sampling: {temperature: 0.2}
  - name: large
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    # No worker runs until a request comes, nor after five idle minutes.
    autoscaling: {min_replicas: 0, max_replicas: 1, downscale_delay_s: 300}
