"""A small trained chat model, for the few tests that random weights cannot serve."""

import huggingface_hub
import pytest

CHAT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
NO_MODEL = "no trained model could be downloaded"


def chat_model():
    """The name of the first model that downloads. The test is skipped if none does."""
    failures = []
    for name in CHAT_MODELS:
        try:
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        except OSError as error:
            failures.append(f"{name}: {error}")
        else:
            return name
    pytest.skip(f"{NO_MODEL}; add one to CHAT_MODELS in {__file__}\n" + "\n".join(failures))
