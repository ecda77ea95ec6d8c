"""Stand-ins for the parts of vLLM and SGLang that the adapters use, written from their source."""
