import os
import shutil

# Without a GPU the CUDA kernels run in Triton's interpreter, which is chosen when Triton loads.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that would skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--forbid-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer Llama with random weights, a small tokenizer and a chat template."""
    return checkpoints.build(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
async def fleet():
    from tests.support.fleet import Fleet

    async with Fleet() as running:
        yield running


@pytest.fixture
def processes(tmp_path):
    from benchmarks.processes import Processes

    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """`tokenway serve` with SmolLM2-135M-Instruct."""
    from benchmarks.processes import Processes

    with Processes(tmp_path_factory.mktemp("smol")) as started:
        yield started.serve(checkpoints.SMOL)
