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
from typing import Any

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway_common.service import machine
from tokenway_tools.bench.results.encoding import encode
from tokenway_tools.redaction import redacted

FORMAT_VERSION = 1
_PACKAGES = ("tokenway", "torch", "numba", "triton", "grpcio", "vllm", "sglang")


def check_output(path: Path) -> None:
    try:
        if path.is_dir():
            raise ConfigError(f"{printable(path)}: is a directory")
        if path.is_file() or not path.exists():
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            (probe := _beside(path.resolve())).touch()
            probe.unlink()
    except OSError as error:
        raise ConfigError(f"{printable(path)}: cannot be written: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_text(text, "utf-8")
        return
    draft = _beside(target := path.resolve())
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def save(
    path: Path, result: dict[str, Any], args: argparse.Namespace, metrics: Mapping[str, Any]
) -> None:
    """`metrics` are the lists of values for PyTorch's benchmark database."""
    arguments = redacted({key: value for key, value in vars(args).items() if key != "run"})
    about = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "args": arguments}
    files = {path: encode(result | about)}
    if os.environ.get("SAVE_TO_PYTORCH_BENCHMARK_FORMAT", "0") not in ("", "0"):
        records = [
            {
                "benchmark": {"name": "Tokenway benchmark", "extra_info": {"args": arguments}},
                "model": {"name": args.model},
                "metric": {
                    "name": name,
                    "benchmark_values": values,
                    "extra_info": _scalars(result),
                },
            }
            for name, values in metrics.items()
        ]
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


def describe_machine() -> dict[str, Any]:
    cpu, versions = (
        platform.processor() or platform.machine(),
        {"python": platform.python_version()},
    )
    with contextlib.suppress(OSError):
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cpu = named[1] if named else cpu
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "platform": platform.platform(),
        "cpu": cpu,
        "cores": machine.core_count(),
        "memory_bytes": machine.memory_limit(),
        "gpus": len(machine.visible_gpus()),
        "versions": versions,
    }


def _scalars(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if not isinstance(value, list | dict)}


def _beside(path: Path) -> Path:
    return path.with_name(f".tokenway-{secrets.token_hex(8)}")
