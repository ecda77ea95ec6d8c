"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway_common.config.reading.files import as_object, read_json
from tokenway_worker.checkpoint import hub
from tokenway_worker.checkpoint.file_digest import file_digest

# sentence-transformers' files say what an embedding or reranking model computes.
_SENTENCE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",
)
CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", *_SENTENCE_FILES)
TEXT_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "[0-9]*_*/model.safetensors",  # A dense stage's few weights.
)
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# Not `*.safetensors`: Mistral's repositories hold the weights a second time under another name.
_SHARDS_WITHOUT_INDEX = "model*.safetensors"
METADATA_BYTES = 128 * 2**20


def locate(
    model: str, patterns: Sequence[str], revision: str | None = None, cache: str | None = None
) -> Path:
    """The folder of `model`, after downloading the files that match `patterns` if need be."""
    if is_on_the_hub(model):
        return hub.download(model, patterns, revision, cache)
    name = printable(model)
    path = Path(os.path.expanduser(model))  # Path's own method raises for an unknown user.
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{name}: a model is a folder or a Hub repository, not a file")
    raise ConfigError(f"{name}: no such folder")


def is_on_the_hub(model: str) -> bool:
    """Whether `model` has the form of a repository's name, and no file or folder has that name."""
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model, re.ASCII)
    return bool(is_name) and not os.path.exists(model)


def download_weights(model: str, revision: str | None = None, cache: str | None = None) -> None:
    """Complete the folder that `locate` gives. Only their index knows the names of shards."""
    folder = locate(model, (_WHOLE, _INDEX), revision, cache)
    if (folder / _WHOLE).exists():
        return
    shards = set(shard_index(folder).values())
    missing = [glob.escape(os.path.relpath(file, folder)) for file in shards if not file.exists()]
    if missing or not shards:
        locate(model, missing or [_SHARDS_WITHOUT_INDEX], revision, cache)


def read_optional_json(path: Path) -> dict[str, Any]:
    return _read_metadata(path) if path.exists() else {}


def read_model_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    refuse_adapter(folder)
    return with_overrides(_read_metadata(folder / "config.json"), overrides)


def with_overrides(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A `config.json` as `hf_overrides` changes it."""
    config = stored | overrides
    if "text_config" in overrides:  # As in vLLM, only there are objects merged.
        config["text_config"] = _merged(stored.get("text_config"), overrides["text_config"])
    return config


def _merged(stored: object, override: object) -> object:
    if not (isinstance(stored, dict) and isinstance(override, dict)):
        return override
    return stored | {key: _merged(stored.get(key), value) for key, value in override.items()}


def refuse_adapter(folder: Path) -> None:
    """Refuse a model's folder that holds a LoRA adapter.

    transformers would apply the adapter, so to ignore it is to serve another model.
    """
    path = folder / "adapter_config.json"
    if path.exists():
        raise ConfigError(
            f"{printable(path)}: adapters are not supported in place of a model. Serve its base "
            "model with --lora-modules NAME=FOLDER, or merge the two with peft's merge_and_unload"
        )


def _read_metadata(path: Path) -> dict[str, Any]:
    return as_object(read_json(path, METADATA_BYTES, lenient=True), path)


def shard_index(folder: Path) -> dict[str, Path]:
    """The file of each tensor, if they are sharded. As in transformers, a whole file wins."""
    if (folder / _WHOLE).exists():
        return {}
    path = folder / _INDEX
    index = read_optional_json(path).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise ConfigError(f"{printable(path)}: weight_map must give a file name for each tensor")
    return {tensor: folder / name for tensor, name in index.items()}


def safetensors_files(folder: Path) -> list[Path]:
    whole = folder / _WHOLE
    if whole.exists():
        return [whole]
    return sorted(set(shard_index(folder).values()) or folder.glob(_SHARDS_WITHOUT_INDEX))


def weights_digest(folder: Path, config: dict[str, Any], is_dummy: bool) -> str:
    """A name for the weights and the config together.

    It is the same under every engine, so that one engine can continue another's answer.
    """
    content = "dummy" if is_dummy else [file_digest(file) for file in _weight_files(folder)]
    return digest_of(content, json.dumps(config, sort_keys=True))


def _weight_files(folder: Path) -> list[Path]:
    files = [file for file in safetensors_files(folder) if file.exists()]
    if not files:  # Other engines read other formats.
        for suffix in ("safetensors", "bin", "gguf"):
            files += folder.glob(f"*.{suffix}")
    return sorted(files)


def file_versions(folder: Path) -> dict[Path, str]:
    """For the config and each file of weights, a text that changes when the file does."""
    versions = {}
    for file in (folder / "config.json", *folder.glob("*.safetensors")):
        with contextlib.suppress(OSError):
            status = file.stat()
            versions[file] = f"{file.resolve()} {status.st_size} {status.st_mtime_ns}"
    return versions


def require_unchanged(folder: Path, versions: dict[Path, str]) -> None:
    """Raise if a file has changed since `file_versions` gave these.

    Tensors are read one by one, so a change meanwhile would mix two checkpoints.
    """
    current = file_versions(folder)
    for file, version in versions.items():
        if current.get(file) != version:
            raise ServiceError(
                f"{printable(file)} changed while it was loading; start again once it is complete"
            )


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
