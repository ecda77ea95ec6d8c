"""The one place where Triton kernels are launched."""

import os
from typing import Any

import torch


def is_interpreted() -> bool:
    """Triton's interpreter runs the kernels on the CPU, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def device_name() -> str:
    return "cpu" if is_interpreted() else "cuda"


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    # The compiler may fuse a product into a sum in one variant of a kernel and not in another,
    # which would round them differently.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def to_device(host: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
    """Copy without waiting. torch keeps a pinned buffer from reuse until its copy has run."""
    if target is None:
        target = torch.empty_like(host, device=device_name())
    return target.copy_(host if is_interpreted() else host.pin_memory(), non_blocking=True)
