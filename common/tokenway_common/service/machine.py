"""The cores, memory and GPUs that this process may use, found without importing torch."""

import math
import os
import shutil
import subprocess
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count(cgroup: Path = CGROUP) -> int:
    """Threads that spin collapse when they outnumber the affinity mask or a container's quota."""
    numbers = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    quota = math.floor(numbers[0] / numbers[1]) if len(numbers) == 2 else math.inf
    return int(max(1, min(len(allowed_cores()), quota)))


def memory_limit(cgroup: Path = CGROUP) -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([physical, *limits])


def visible_gpus() -> list[str]:
    """Values for `CUDA_VISIBLE_DEVICES`, one for each card."""
    if not shutil.which("nvidia-smi"):
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [card.strip() for card in chosen.split(",") if card.strip() not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()
    except (OSError, subprocess.SubprocessError):
        return []


def _numbers(path: Path) -> list[int]:
    """Skips "max" and -1, which mean no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
