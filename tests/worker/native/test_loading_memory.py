"""Loading a checkpoint takes little more memory than holding it, and reads it once."""

import sys
from unittest import mock

import pytest
import transformers

from tests.support import checkpoints
from tests.support.programs import ROOT, run
from tests.support.stepping import load_backend
from tokenway_worker.native.weights import sources

PROGRAM = """
import ctypes, pathlib, sys
from tests.support.stepping import load_backend

def kibibytes(name):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))

def load(folder):
    return load_backend(pathlib.Path(folder), "cpu", "bfloat16", blocks=1, max_tokens=16)

first = load(sys.argv[1])  # Brings in the kernels, which are no part of the model.
pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before = kibibytes("VmRSS")
second = load(sys.argv[2])
ctypes.CDLL(None).malloc_trim(0)
print(kibibytes("VmHWM") - before, kibibytes("VmRSS") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_within_a_fifth_of_what_stays(tmp_path):
    small = checkpoints.build(tmp_path / "small", "Mixtral")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 32}
    large = checkpoints.build(tmp_path / "large", "Mixtral", **sizes)
    transformers.AutoModelForCausalLM.from_pretrained(large, dtype="bfloat16").save_pretrained(
        large
    )
    done = run(sys.executable, "-c", PROGRAM, small, large, cwd=ROOT)
    peak, final = (1024 * int(number) for number in done.stdout.split())
    assert 0.7 < final / (large / "model.safetensors").stat().st_size < 1.2
    assert peak < 1.2 * final


def test_a_file_is_opened_once_however_many_tensors_its_header_names(tiny):
    with mock.patch.object(sources, "safe_open", wraps=sources.safe_open) as opening:
        load_backend(tiny, "reference")
    assert opening.call_count == 1
