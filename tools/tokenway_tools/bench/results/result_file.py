"""Where results go: checked before the run, and written whole or not at all."""

import argparse
import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway_common.service import machine
from tokenway_tools.bench.results.encoding import encode
from tokenway_tools.bench.results.summary import Result
from tokenway_tools.redaction import redacted

FORMAT_VERSION = 1
_PACKAGES = ("tokenway", "torch", "numba", "triton", "grpcio", "vllm", "sglang")


def check_output(path: Path) -> None:
    """Make the folder, and raise `ConfigError` unless a result can be written there."""
    try:
        if path.is_dir():
            raise ConfigError(f"{printable(path)}: is a directory")
        if path.is_file() or not path.exists():
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            probe = _beside(path.resolve())
            probe.touch()
            probe.unlink()
    except OSError as error:
        raise ConfigError(f"{printable(path)}: cannot be written: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_text(text, "utf-8")
        return
    target = path.resolve()
    draft = _beside(target)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def save(
    path: Path, result: Result, args: argparse.Namespace, metrics: Mapping[str, object]
) -> None:
    """Write a result, and if asked to, its `metrics` for PyTorch's benchmark database."""
    arguments = redacted({key: value for key, value in vars(args).items() if key != "run"})
    about = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "args": arguments}
    files = {path: encode(result | about)}
    if os.environ.get("SAVE_TO_PYTORCH_BENCHMARK_FORMAT", "0") not in ("", "0"):
        records = _database_records(result, arguments, metrics)
        files[path.with_name(f"{path.stem}.pytorch.json")] = encode(records)
    for file, text in files.items():
        try:
            write_atomically(file, text)
        except OSError as error:
            print(text)
            cause = f"cannot write {printable(file)} ({error.strerror}); it is on standard output"
            raise ServiceError(cause) from None
    print(f"Saved to {printable(path)}", file=sys.stderr)


def timestamp() -> str:
    return datetime.datetime.now().strftime("%Y%m%d-%H%M%S")


def describe_machine() -> Result:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "platform": platform.platform(),
        "cpu": _cpu_name(),
        "cores": machine.core_count(),
        "memory_bytes": machine.memory_limit(),
        "gpus": len(machine.visible_gpus()),
        "versions": versions,
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.processor() or platform.machine()


def _database_records(
    result: Result, arguments: Mapping[str, object], metrics: Mapping[str, object]
) -> list[Result]:
    scalars = {key: value for key, value in result.items() if not isinstance(value, list | dict)}
    return [
        {
            "benchmark": {"name": "Tokenway benchmark", "extra_info": {"args": arguments}},
            "model": {"name": arguments["model"]},
            "metric": {"name": name, "benchmark_values": values, "extra_info": scalars},
        }
        for name, values in metrics.items()
    ]


def _beside(path: Path) -> Path:
    return path.with_name(f".tokenway-{secrets.token_hex(8)}")
