"""What `tokenway batch --model` settles before it starts any process."""

import json

import pytest

from tests.support.programs import in_process
from tests.tools.batch.lines import completion
from tokenway.errors import ServiceError
from tokenway_tools.batch import fleets

STARTED = "the fleet was started"


@pytest.fixture
def run_batch(capsys, tmp_path, monkeypatch):
    """Runs a batch of one line up to the start of its fleet, on a file of these models."""

    def start_fleet(*_, **__):
        raise ServiceError(STARTED)

    def run(models, *flags):
        deployment = tmp_path / "models.json"
        deployment.write_text(json.dumps({"models": models}))
        files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
        status, _, errors = in_process(capsys, "batch", *files, "--model", deployment, *flags)
        return status, errors

    monkeypatch.setattr(fleets, "Supervisor", start_fleet)
    monkeypatch.setattr(fleets, "configure_logging", lambda *_: None)
    (tmp_path / "in").write_text(json.dumps(completion(0)))
    return run


def test_a_model_that_serve_refuses_starts_nothing(run_batch, tiny):
    status, errors = run_batch({"model": str(tiny), "stop": ["x"]}, "--convert", "embed")
    assert status == 2
    assert "generates no text; remove stop" in errors
