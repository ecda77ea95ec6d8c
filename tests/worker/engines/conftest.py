import json
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support import checkpoints
from tests.worker.engines.stand_ins import fake_sglang, fake_vllm
from tokenway_worker.engines.external import per_request


@pytest.fixture
def stand_ins(monkeypatch):
    """Makes the stand-ins importable as vLLM and SGLang, and undoes what an adapter changes."""
    for module in (fake_vllm, fake_sglang):
        for name in module.MODULES:
            monkeypatch.setitem(sys.modules, name, module)
    # The real one would end every process that the tests have started.
    monkeypatch.setattr(per_request, "start_reaper", lambda: SimpleNamespace(communicate=list))
    monkeypatch.setattr(logging.root, "handlers", [])
    with mock.patch.dict(os.environ):
        yield
    logging.captureWarnings(False)


@pytest.fixture(scope="session")
def text_files(tmp_path_factory):
    """A checkpoint without weights, which is all that a worker reads of another engine's model."""
    folder = tmp_path_factory.mktemp("text-files")
    checkpoints.byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": checkpoints.END}))
    return folder
