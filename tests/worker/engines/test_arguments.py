import importlib.util

import pytest

from tests.support.programs import ROOT, in_process


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_missing_engine_says_how_to_install_it(capsys, monkeypatch, engine):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, _, errors = in_process(
        capsys, "check", ROOT / "examples/engine-args.json", "--engine", engine
    )
    assert (status, f"pip install {engine} tokenway" in errors) == (2, True)
