"""vLLM and SGLang as a worker's engine."""
