"""Fields of a deployment that have no effect on one machine are reported."""

import pytest

from tests.support.programs import in_process
from tokenway_common.service import machine

CARDS = "env: {CUDA_VISIBLE_DEVICES: '1'}"
ACCELERATOR = "resources: {accelerator: H100}"


def deployment(folder, field):
    path = folder / "models.yaml"
    path.write_text(f"model: a/model\n{field}")
    return path


@pytest.mark.parametrize(
    ("field", "gpus", "reported"),
    [
        (CARDS, ["0", "1"], ["env.CUDA_VISIBLE_DEVICES"]),
        (CARDS, [], []),  # With no cards to hand out, the variable reaches the worker.
        (ACCELERATOR, ["0"], ["resources.accelerator"]),
        (ACCELERATOR, [], ["resources.accelerator"]),
        ("env: {OTHER: '1'}", ["0"], []),
    ],
)
def test_what_this_machine_overrules_is_reported(
    capsys, monkeypatch, tmp_path, field, gpus, reported
):
    monkeypatch.setattr(machine, "visible_gpus", lambda: gpus)
    status, output, _ = in_process(capsys, "check", deployment(tmp_path, field))
    assert status == 0
    notices = [line for line in output.splitlines() if line.startswith("No effect: a/model: ")]
    assert [notice.split(": ")[2] for notice in notices] == reported


def test_a_cluster_obeys_both(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0"])
    path = deployment(tmp_path, f"{CARDS}\n{ACCELERATOR}")
    status, output, errors = in_process(capsys, "render", "kubernetes", path, "--image", "i")
    assert (status, errors) == (0, "")
    assert "CUDA_VISIBLE_DEVICES" in output
    assert "H100" in output


def test_a_cluster_has_no_use_for_an_accelerator_without_a_gpu(capsys, tmp_path):
    path = deployment(tmp_path, f"{ACCELERATOR}\nengine_args: {{device: cpu}}")
    status, _, errors = in_process(capsys, "render", "kubernetes", path, "--image", "i")
    assert status == 0
    assert "resources.accelerator has no effect" in errors
