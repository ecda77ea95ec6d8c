"""Where parameters come from: safetensors files, or a seeded generator."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open

from tokenway.errors import ConfigError, printable, quoted
from tokenway_worker.checkpoint.files import safetensors_files, shard_index

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether the tensor is stored, and has not been taken."""

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor of this name. Raises `ConfigError` if it is missing or has another shape."""

    def take_any(self, name: str) -> torch.Tensor:
        """A stored tensor of any shape and dtype, such as a quantized matrix's codes."""

    def check_all_taken(self) -> None:
        """Raises `ConfigError` if a tensor is left over, since the model is then another."""


class _Location(NamedTuple):
    file: Path
    opened: safe_open
    """Shared by the file's tensors, since opening parses a header that names them all."""
    name: str


class SafetensorsWeights:
    """Hands out each tensor once, with its shape checked.

    `renamed` maps prefixes of stored names to those that are asked for. Tensors whose names start
    with one of `unused` are passed over.
    """

    def __init__(
        self,
        folder: Path,
        on_progress: Callable[[int, int], None],
        renamed: Mapping[str, str] | None = None,
        unused: tuple[str, ...] = (),
    ) -> None:
        self._on_progress = on_progress
        self._untaken: dict[str, _Location] = {}
        for location in _stored_tensors(folder):
            # Older checkpoints store RoPE's frequencies, which follow from the config.
            if location.name.startswith(unused) or location.name.endswith("rotary_emb.inv_freq"):
                continue
            name = with_asked_prefix(location.name, renamed or {})
            if name in self._untaken:
                raise ConfigError(f"the checkpoint has the tensor {printable(name)} twice")
            self._untaken[name] = location
        self._total = len(self._untaken)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.take_any(name)
        require_shape(name, tensor, shape)
        if tensor.dtype not in FLOAT_DTYPES:
            raise ConfigError(f"the tensor {name} is quantized ({tensor.dtype}), but has no scales")
        return tensor

    def take_any(self, name: str) -> torch.Tensor:
        if name not in self._untaken:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        file, opened, name = self._untaken.pop(name)
        with _reading(file, name):
            tensor: torch.Tensor = opened.get_tensor(name)
        self._on_progress(self._total - len(self._untaken), self._total)
        return tensor

    def check_all_taken(self) -> None:
        if self._untaken:
            raise ConfigError(
                f"the checkpoint has {len(self._untaken)} tensors that config.json gives no place, "
                f"such as {quoted(min(self._untaken))}"
            )


class RandomWeights:
    """Seeded random tensors in place of a checkpoint's, scaled to keep activations near 1.

    They are the same for every process on one kind of device.
    """

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, device=self._device).uniform_(-1, 1, generator=generator)
        if len(shape) > 1:
            return values.mul_((3 / shape[-1]) ** 0.5)
        return values.mul_(0.1).add_(1 if "norm" in name else 0)

    def take_any(self, name: str) -> torch.Tensor:
        raise KeyError(name)

    def check_all_taken(self) -> None:
        """There is nothing to leave over."""


def require_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ConfigError(
            f"the tensor {name} has shape {tuple(tensor.shape)}; config.json implies {shape}"
        )


def with_asked_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    """The name by which a model asks for a stored tensor. The first prefix that fits applies."""
    for stored, asked in prefixes.items():
        if name.startswith(stored):
            return asked + name.removeprefix(stored)
    return name


def _stored_tensors(folder: Path) -> Iterator[_Location]:
    files = safetensors_files(folder)
    if not files:
        raise ConfigError(
            f"{printable(folder)} has no model.safetensors; the native engine reads no other "
            "format. Give the --revision of a conversion, or --engine vllm if it generates text"
        )
    one_tensor_of = {file: name for name, file in shard_index(folder).items()}
    for file in files:
        with _reading(file, one_tensor_of.get(file)):
            # Not mapped, since the pages already read would then stay resident.
            opened = safe_open(file, "pt", backend="pread")
        names = opened.keys()
        yield from (_Location(file, opened, name) for name in names)


@contextlib.contextmanager
def _reading(file: Path, holding: str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, UnicodeError) as error:
        what = f", which should hold {holding}," if holding else ""
        state = f"is damaged or cut short ({error})" if file.exists() else "is missing"
        raise ConfigError(f"{printable(file)}{what} {printable(state)}") from None
