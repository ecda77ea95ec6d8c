import json

import pytest

from tests.support.programs import ROOT, in_process
from tests.tools.bench.test_encoding import strictly

# As vLLM writes it, with a bare NaN and without our own keys.
THEIRS = """{"model_id": "<script>", "completed": 9, "failed": 0, "output_throughput": 100.0,
"mean_ttft_ms": 50, "mean_tpot_ms": NaN}"""


def test_latency_and_throughput_take_a_workers_sidecar(tiny, tmp_path, capsys):
    common = [
        "--model",
        tiny,
        "--extra-engine-args",
        ROOT / "examples/engine-args.json",
        "--load-format",
        "dummy",
    ]
    common += [
        "--tensor-parallel-size",
        1,
        "--input-len",
        20,
        "--output-len",
        5,
        "--output-json",
        tmp_path / "r.json",
    ]
    assert (
        in_process(capsys, "bench", "latency", *common, "--num-iters", 3, "--num-iters-warmup", 1)[
            0
        ]
        == 0
    )
    result = strictly((tmp_path / "r.json").read_text())
    assert (len(result["latencies"]), result["percentiles"]["50"]) == (
        3,
        sorted(result["latencies"])[1],
    )
    assert (result["engine_options"]["enable_prefix_caching"], "float16" in result["engine"]) == (
        False,
        True,
    )
    assert in_process(capsys, "bench", "throughput", *common, "--num-prompts", 7)[0] == 0
    result = strictly((tmp_path / "r.json").read_text())
    assert (result["num_requests"], result["total_num_tokens"], result["partial"]) == (
        7,
        175,
        False,
    )
    assert result["tokens_per_second"] == pytest.approx(175 / result["elapsed_time"])


@pytest.mark.parametrize(
    ("changes", "worse"),
    [
        ({"output_throughput": 96, "mean_ttft_ms": 20}, None),
        ({"output_throughput": 94}, "output_throughput"),
        ({"mean_ttft_ms": 53}, "mean_ttft_ms"),
        ({"mean_ttft_ms": None}, "mean_ttft_ms"),
        ({"failed": 1}, "failed"),
        ({"partial": True}, "partial"),
    ],
)
def test_compare_prints_ratios_and_fails_on_a_regression(tmp_path, capsys, changes, worse):
    (before := tmp_path / "a.json").write_text(THEIRS)
    (after := tmp_path / "b.json").write_text(
        json.dumps(json.loads(THEIRS) | {"format_version": 1} | changes)
    )
    flags = ["--html", tmp_path / "report.html", "--fail-on-regression"]
    status, output, errors = in_process(capsys, "bench", "compare", before, after, *flags)
    assert (status, worse is None or worse in errors) == (int(worse is not None), True)
    assert f"({changes.get('output_throughput', 100) / 100:.2f}x)" in output
    page = (tmp_path / "report.html").read_text()
    assert ("<svg" in page, "&lt;script&gt;" in page, "<script" in page, "src=" in page) == (
        True,
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}", "no benchmark figures"),
        ('{"format_version": 2}', "format version 2"),
        (THEIRS[:40], "cut short"),
    ],
)
def test_compare_refuses_what_it_cannot_read(tmp_path, capsys, content, cause):
    (tmp_path / "a.json").write_text(content)
    status, _, errors = in_process(capsys, "bench", "compare", tmp_path / "a.json")
    assert (status, cause in errors) == (2, True)
