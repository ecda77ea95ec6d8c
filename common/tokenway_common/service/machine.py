"""The cores, memory and GPUs that this process may use, found without importing torch."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
MEMINFO = Path("/proc/meminfo")


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """How many threads can be busy at once, given the affinity mask and every CPU quota."""
    cores = len(allowed_cores())
    for folder in _cgroup_folders(cgroup, membership, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period]:
                cores = min(cores, quota // period)
    return max(1, cores)


def memory_limit(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """The bytes of the machine's memory, or of the tightest limit on this process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders(cgroup, membership, "memory"):
        limits += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    return min(limits)


def available_memory(
    cgroup: Path = CGROUP, membership: Path = MEMBERSHIP, meminfo: Path = MEMINFO
) -> int:
    """The bytes that a new process could take, counting cached files as free."""
    amounts = [memory_limit(cgroup, membership)]
    if kibibytes := _statistic(meminfo, "MemAvailable:"):
        amounts.append(1024 * kibibytes)
    for folder in _cgroup_folders(cgroup, membership, "memory"):
        used = sum(_numbers(folder / "memory.current", folder / "memory.usage_in_bytes"))
        statistics = folder / "memory.stat"
        for name in ("active_file", "inactive_file"):
            used -= _statistic(statistics, f"total_{name}") or _statistic(statistics, name)
        for limit in _numbers(folder / "memory.max", folder / "memory.limit_in_bytes"):
            amounts.append(limit - used)
    return max(0, min(amounts))


def visible_gpus() -> list[str]:
    """Values for `CUDA_VISIBLE_DEVICES`, one for each card."""
    if not shutil.which("nvidia-smi"):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        cards = [card.strip() for card in chosen.split(",")]
        return [card for card in cards if card not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()
    except (OSError, subprocess.SubprocessError):
        return []


def _cgroup_folders(cgroup: Path, membership: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since each may set a limit."""
    # A container may have its own cgroup mounted as the root.
    yield cgroup
    yield cgroup / controller
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            tree = cgroup
        elif controller in controllers.split(","):
            tree = cgroup / controller
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for folder in (own, *own.parents):
            yield tree / folder


def _numbers(*paths: Path) -> list[int]:
    """The numbers in a cgroup's files, apart from "max" and -1, which mean no limit."""
    return [int(word) for path in paths for word in _read(path).split() if word.isdigit()]


def _statistic(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
