"""OpenAI's dialects, with vLLM's additions."""
