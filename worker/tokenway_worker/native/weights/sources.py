"""Where parameters come from: safetensors files, or a seeded generator."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from tokenway.errors import ConfigError, printable, quoted
from tokenway_worker.checkpoint.files import safetensors_files, shard_index


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> torch.Tensor: ...

    def check_all_taken(self) -> None: ...


class SafetensorsWeights:
    """Hands out each tensor once, with its shape checked."""

    def __init__(self, folder: Path, on_progress: Callable[[int, int], None]) -> None:
        self._on_progress = on_progress
        index, files = shard_index(folder), safetensors_files(folder)
        if not files:
            raise ConfigError(
                f"{printable(folder)} has no model.safetensors; the native engine reads no other "
                "format, but --engine vllm does"
            )
        self._untaken: dict[str, Path] = {}
        for file in files:
            expected = next((name for name, shard in index.items() if shard == file), None)
            for name in _open(file, expected).keys():  # noqa: SIM118
                if name in self._untaken:
                    raise ConfigError(f"the tensor {name} is in two of the checkpoint's files")
                # Older checkpoints store this table, which follows from the config.
                if not name.endswith("rotary_emb.inv_freq"):
                    self._untaken[name] = file
        self._total = len(self._untaken)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._untaken:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        # Opened anew each time, so that pages already read do not stay resident.
        tensor: torch.Tensor = _open(self._untaken.pop(name), name).get_tensor(name)
        if tuple(tensor.shape) != shape:
            raise ConfigError(
                f"the tensor {name} has shape {tuple(tensor.shape)}; config.json implies {shape}"
            )
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ConfigError(f"the tensor {name} is quantized ({tensor.dtype}); use --engine vllm")
        self._on_progress(self._total - len(self._untaken), self._total)
        return tensor

    def check_all_taken(self) -> None:
        if self._untaken:
            raise ConfigError(
                f"the checkpoint has {len(self._untaken)} tensors that config.json gives no place, "
                f"such as {quoted(min(self._untaken))}"
            )


class RandomWeights:
    """The same for every process on one kind of device, and scaled to keep activations near 1."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, device=self._device).uniform_(-1, 1, generator=generator)
        if len(shape) == 2:
            return values.mul_((3 / shape[1]) ** 0.5)
        return values.mul_(0.1).add_(1 if "norm" in name else 0)

    def check_all_taken(self) -> None:
        """There is nothing to leave over."""


def _open(file: Path, holding: str | None) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError, UnicodeError) as error:
        what = f", which should hold {holding}," if holding else ""
        state = f"is damaged or cut short ({error})" if file.exists() else "is missing"
        raise ConfigError(f"{printable(file)}{what} {printable(state)}") from None
