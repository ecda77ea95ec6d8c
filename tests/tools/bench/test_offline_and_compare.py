import json

import pytest

from tests.support.programs import ROOT, in_process
from tests.tools.bench.strict import strictly
from tokenway_tools.bench import in_process as bench_in_process

# As vLLM writes it, with a bare NaN and without our own keys.
THEIRS = """{"model_id": "<script>", "completed": 9, "failed": 0, "output_throughput": 100.0,
"mean_ttft_ms": 50, "mean_tpot_ms": NaN}"""


@pytest.fixture
def offline(tiny, tmp_path, capsys, monkeypatch):
    """Runs an in-process benchmark of 20 tokens in and 5 out, and returns its result."""
    monkeypatch.setattr(bench_in_process, "configure_logging", lambda *_: None)
    result = tmp_path / "result.json"

    def run(kind, *flags):
        engine = ["--model", tiny, "--extra-engine-args", ROOT / "examples/engine-args.json"]
        engine += ["--kernels", "reference", "--num-gpu-blocks-override", 64]
        sizes = ["--input-len", 20, "--output-len", 5]
        status, _, errors = in_process(
            capsys, "bench", kind, *engine, *sizes, *flags, "--output-json", result
        )
        assert status == 0, errors
        return strictly(result.read_text())

    return run


def test_latency_takes_a_workers_sidecar_and_caches_no_prefix(offline):
    result = offline("latency", "--num-iters", 3, "--num-iters-warmup", 1, "--batch-size", 2)
    assert len(result["latencies"]) == 3
    assert result["percentiles"]["50"] == sorted(result["latencies"])[1]
    assert result["engine_options"]["enable_prefix_caching"] is False
    assert "float16" in result["engine"]


def test_throughput_counts_every_token(offline):
    result = offline("throughput", "--num-prompts", 7)
    assert result["num_requests"] == 7
    assert result["total_num_tokens"] == 175
    assert result["partial"] is False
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
    before = tmp_path / "a.json"
    before.write_text(THEIRS)
    after = tmp_path / "b.json"
    after.write_text(json.dumps(json.loads(THEIRS) | {"format_version": 1} | changes))
    flags = ["--html", tmp_path / "report.html", "--fail-on-regression"]
    status, output, errors = in_process(capsys, "bench", "compare", before, after, *flags)
    if worse:
        assert status == 1
        assert worse in errors
    else:
        assert status == 0
    assert f"({changes.get('output_throughput', 100) / 100:.2f}x)" in output
    page = (tmp_path / "report.html").read_text()
    assert "<svg" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "src=" not in page


def test_the_report_plots_a_sweep(tmp_path, capsys):
    sweep = [{"output_throughput": rate, "median_ttft_ms": 2 * rate} for rate in (50, 100)]
    (tmp_path / "a.json").write_text(json.dumps(sweep[1] | {"sweep": sweep}))
    in_process(capsys, "bench", "compare", tmp_path / "a.json", "--html", tmp_path / "a.html")
    assert '<polyline points="200.0,136.0 336.0,52.0"' in (tmp_path / "a.html").read_text()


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
    assert status == 2
    assert cause in errors
