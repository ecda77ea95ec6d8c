"""What the supervisor knows of a model's files, without loading them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from tokenway.errors import ConfigError, ServiceError
from tokenway_tools.supervisor.plan import ModelPlan

_WEIGHT_PATTERNS = ("*.safetensors", "*.safetensors.index.json", "*.bin", "*.gguf")
_OPTIONS_WITH_PATHS = ("chat_template", "generation_config")
_OPTIONS_WITH_MODELS = ("tokenizer", "tokenizer_path")


class FileStamp(NamedTuple):
    path: str
    """With links followed, so that a link that is turned to another checkpoint shows."""
    inode: int = 0
    size: int = 0
    modified_ns: int = 0


CheckpointStamp = frozenset[FileStamp]


def checkpoint_stamp(plan: ModelPlan) -> CheckpointStamp:
    """A value that changes with any file that the plan's workers load. It may ask the Hub."""
    options = plan.config.engine_args
    stamps = _stamp_model(plan.config.model, plan)
    for name in _OPTIONS_WITH_MODELS:
        if options.get(name):
            stamps += _stamp_model(str(options[name]), plan)
    for name in _OPTIONS_WITH_PATHS:
        if options.get(name):
            stamps += _stamp_path(str(options[name]))
    return frozenset(stamps)


def main_memory_needed(plan: ModelPlan, machine_has_gpus: bool) -> int:
    """The bytes that one worker takes. On GPUs it is the cards that run out, so this is 0."""
    if plan.gpus(machine_has_gpus):
        return 0
    return sum(file.size for file in _stamp_path(plan.config.model))


def _stamp_model(model: str, plan: ModelPlan) -> list[FileStamp]:
    from tokenway_worker.checkpoint.files import locate

    if os.path.exists(os.path.expanduser(model)):
        return _stamp_path(model)
    options = plan.config.engine_args
    try:
        snapshot = locate(
            model, ["config.json"], options.get("revision"), options.get("download_dir")
        )
    except (ConfigError, ServiceError, OSError):
        return []  # Its worker says what is wrong, or has a token or an engine that can find it.
    return [FileStamp(snapshot.name)]  # The folder is named after the commit.


def _stamp_path(text: str) -> list[FileStamp]:
    """Nothing for a text that is no path, such as a template itself."""
    from tokenway_worker.checkpoint.files import TEXT_FILES

    path = Path(os.path.expanduser(text))
    files = [path]
    if os.path.isdir(path):
        files = [
            file for pattern in (*TEXT_FILES, *_WEIGHT_PATTERNS) for file in path.glob(pattern)
        ]
    stamps = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            status = file.stat()
            target = os.path.realpath(file)
            stamps.append(FileStamp(target, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps
