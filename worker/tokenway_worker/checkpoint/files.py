"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway_common.config.reading.files import as_object, read_json

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# Not `*.safetensors`: Mistral's repositories hold the weights a second time under another name.
WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
METADATA_BYTES = 128 * 2**20


def locate(
    model: str, patterns: Sequence[str], revision: str | None = None, cache: str | None = None
) -> Path:
    """The folder of `model`, after downloading the files that match `patterns` if need be."""
    name = printable(model)
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{name}: a model is a folder or a Hub repository, not a file")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model, re.ASCII):
        raise ConfigError(f"{name}: no such folder")
    if not sys.stderr.isatty():
        disable_progress_bars()  # Standard error then holds JSON lines.
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=list(patterns)
        )
    except hub_errors.GatedRepoError:
        raise ConfigError(
            f"{name} is gated: accept its terms on huggingface.co, and set HF_TOKEN to a token "
            "of that account"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision!r}") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise ConfigError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub: check the name, "
            "and set HF_TOKEN if the model is private"
        ) from None
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ServiceError(
            f"cannot download {name}, and it is not in the cache: check the name, the network "
            f"and HF_TOKEN ({cause})"
        ) from None
    return Path(folder)


def read_optional_json(path: Path) -> dict[str, Any]:
    return _read_metadata(path) if path.exists() else {}


def read_model_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    return _read_metadata(folder / "config.json") | overrides


def _read_metadata(path: Path) -> dict[str, Any]:
    return as_object(read_json(path, METADATA_BYTES, lenient=True), path)


def shard_index(folder: Path) -> dict[str, Path]:
    """The file of each tensor, if the weights are sharded."""
    path = folder / "model.safetensors.index.json"
    index = read_optional_json(path).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise ConfigError(f"{printable(path)}: weight_map must give a file name for each tensor")
    return {tensor: folder / name for tensor, name in index.items()}


def safetensors_files(folder: Path) -> list[Path]:
    return sorted(set(shard_index(folder).values()) or folder.glob("model*.safetensors"))


def weights_digest(folder: Path, config: dict[str, Any], is_dummy: bool) -> str:
    """The same under every engine, so that one engine can continue another's answer."""
    others = (
        file for suffix in ("safetensors", "bin", "gguf") for file in folder.glob(f"*.{suffix}")
    )
    files = [file for file in safetensors_files(folder) if file.exists()] or sorted(others)
    return digest_of(
        "dummy" if is_dummy else _file_digests(files), json.dumps(config, sort_keys=True)
    )


def _file_digests(files: Iterable[Path]) -> list[str]:
    """SHA-256 of each file. The Hub's cache names a large file by it, which saves reading it."""
    digests = []
    for file in files:
        target = file.resolve()
        if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
            digests.append(target.name)
        else:
            with target.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digests


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
