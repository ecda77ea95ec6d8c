import sys

import pytest

from tests.support.programs import ROOT, run


def test_the_gpu_command_runs_at_toy_size():
    pytest.importorskip("triton")
    done = run(sys.executable, "-m", "benchmarks.gpu", "--toy", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [len(line.split()) for line in done.stdout.splitlines() if line.startswith("toy ")] == [
        7,
        7,
    ]
    assert "Tests passed" in done.stdout
