import os
import shutil

# Without a GPU the CUDA kernels run in Triton's interpreter, which is chosen when Triton loads.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints, trained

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps every test that downloads a model out of `make test`."""
    for item in items:
        if "trained_model" in item.fixturenames:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # A missing program is a fault of the set-up. A public model may be missing for a day.
    is_forbidden = item.config.getoption("--forbid-skips") and report.skipped
    if is_forbidden and trained.NO_MODEL not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"skipped: {report.longrepr}"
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
def trained_model():
    """The name of a SmolLM2 chat model that is in the download cache."""
    return trained.chat_model()


@pytest.fixture(scope="session")
def smol(tmp_path_factory, trained_model):
    """`tokenway serve` with `trained_model`."""
    from benchmarks.processes import Processes

    with Processes(tmp_path_factory.mktemp("smol")) as started:
        yield started.serve(trained_model)
