"""Whatever is wrong with the kernel cache, the worker compiles, warns and serves."""

import contextlib
import resource
import shutil

import pytest
from structlog.testing import capture_logs

from tests.support.stepping import load_backend
from tokenway import Client
from tokenway_worker.native.backends.cpu.simd import kernel_cache
from tokenway_worker.native.backends.cpu.simd.compiler import entry_point


def triple(x):
    return 3 * x


def start():
    """Run a kernel as a new process would. Returns whether it was cached, and the warnings."""
    kernel = entry_point(triple)
    with capture_logs() as logs:
        assert kernel(5) == 15
    return bool(kernel.stats.cache_hits), [entry["event"] for entry in logs]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_cache.config, "CACHE_DIR", "")
    return tmp_path


@contextlib.contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def flip_a_bit(content):
    damaged = bytearray(content)
    damaged[len(content) // 2] ^= 1
    return damaged


def test_the_second_start_compiles_nothing(home):
    assert start() == (False, [])
    assert start() == (True, [])


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-100], flip_a_bit])
def test_a_damaged_file_is_replaced(home, damage):
    start()
    (path,) = home.rglob("triple-*")
    path.write_bytes(damage(path.read_bytes()))
    assert start() == (False, ["a cached kernel is damaged, and is compiled again"])
    assert start() == (True, [])


def test_a_disk_that_fills_up_keeps_no_part_of_a_file(home):
    with files_limited_to(1000):
        _, warnings = start()
    assert warnings == ["cannot cache a kernel, so the next start compiles it again"]
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_a_folder_that_cannot_be_made(home):
    (home / "tokenway").write_text("a file in the way")
    assert start() == (False, ["cannot cache a kernel, so the next start compiles it again"])


@pytest.mark.slow
def test_a_worker_serves_from_a_broken_cache(processes, tiny, tmp_path):
    load_backend(tiny, "cpu").close()
    usual = kernel_cache.folder()
    broken = shutil.copytree(usual, tmp_path / "kernels" / usual.name)
    for path in broken.glob("rms_norm-*"):
        path.write_bytes(path.read_bytes()[:500])
    for path in list(broken.glob("gather-*")):
        path.unlink()
        path.mkdir()
    worker = processes.worker(tiny, env={"NUMBA_CACHE_DIR": str(broken.parent)})
    with Client(processes.router([worker.grpc]).wait_until_ready().grpc) as client:
        assert len(client.generate("the", max_tokens=4, ignore_eos=True).token_ids) == 4
    assert worker.events("a cached kernel is damaged, and is compiled again")
    assert worker.events("cannot read a cached kernel")
    assert worker.events("cannot cache a kernel, so the next start compiles it again")
