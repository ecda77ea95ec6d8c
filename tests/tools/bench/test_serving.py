import asyncio
import json
import signal
import statistics
import subprocess
import time

import pytest
from aiohttp import web

from benchmarks.processes import TOKENWAY, free_port
from tests.support import engines
from tests.support.fleet import until
from tests.support.programs import in_process
from tests.tools.bench.test_encoding import strictly
from tokenway_tools.bench.load.measurement import Measurement
from tokenway_tools.bench.load.offering import Run, Traffic, arrival_times, offer
from tokenway_tools.bench.results.summary import summarize
from tokenway_tools.cli.main import build_parser
from tokenway_tools.cli.open_files import raise_open_file_limit


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def text(content, **fields):
    return event(choices=[{"delta": {"content": content}, **fields}])


def ending(tokens):
    return (
        event(choices=[], usage={"prompt_tokens": 10, "completion_tokens": tokens})
        + b"data: [DONE]\n\n"
    )


@pytest.fixture
async def mock(fleet):
    """Serves what `script(number, body)` yields: bytes, seconds to wait, or a status."""

    async def start(script):
        async def handle(request):
            bodies.append(body := await request.json())
            response = web.StreamResponse()
            async for step in script(len(bodies) - 1, body):
                if isinstance(step, int):
                    return web.Response(status=step)
                await response.prepare(request)
                await (asyncio.sleep(step) if isinstance(step, float) else response.write(step))
            return response

        runner, port, bodies = (
            web.ServerRunner(web.Server(handle, handler_cancellation=True)),
            free_port(),
            [],
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
        fleet.push_async_callback(runner.cleanup)
        return ["--port", port, "--model", "mock", "--random-input-len", 10], bodies

    return start


@pytest.fixture
def bench(tmp_path):
    async def run(*flags, while_running=None, **options):
        path = tmp_path / "new folder/result.json"
        command = map(str, [*TOKENWAY, "bench", "serve", *flags, "--result-filename", path])
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, **options)
        if while_running:
            await while_running(process)
        output = (await process.communicate())[0].decode()
        return process.returncode, strictly(path.read_text()), output

    return run


def test_known_arrivals_give_the_known_figures():
    flags = ["bench", "serve", "--goodput", "ttft:150", "tpot:40", "--metric-percentiles", "75"]
    measurements = [
        Measurement(0, 0, [0.1, 0.14, 0.22], [], 10, 5, 0),
        Measurement(0.5, 1, [1.3], [], 30, 1, 20),
        Measurement(1, 1, failure="timeout"),
    ]
    result = summarize(Run(measurements, 2), Traffic(rate=2), build_parser().parse_args(flags))
    expected = {
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 40,
        "total_output_tokens": 6,
        "cached_share": 0.5,
        "request_throughput": 1,
        "request_goodput": 0.5,
        "output_throughput": 3,
        "total_token_throughput": 23,
        "mean_ttft_ms": 200,
        "std_ttft_ms": 100,
        "p75_ttft_ms": 250,
        "mean_tpot_ms": 30,
        "median_itl_ms": 60,
        "mean_e2el_ms": 260,
        "mean_scheduled_ttft_ms": 450,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


async def test_a_role_only_chunk_is_no_token_and_chunks_are_not_counted(mock, bench, tiny):
    async def script(_number, _body):
        for step in (
            event(choices=[{"delta": {"role": "assistant", "content": ""}}]),
            0.4,
            text("a b c"),
            0.2,
        ):
            yield step
        yield b": comment\r\n" + text("d e") + text("", finish_reason="length") + ending(5)

    flags, _ = await mock(script)
    status, result, _ = await bench(
        *flags,
        "--backend",
        "openai-chat",
        "--tokenizer",
        tiny,
        "--num-prompts",
        3,
        "--save-detailed",
    )
    assert (status, result["output_lens"], [len(gaps) for gaps in result["itls"]]) == (
        0,
        [5] * 3,
        [1] * 3,
    )
    # A busy machine only adds time, so these are floors.
    assert (result["median_ttft_ms"] >= 400, result["median_e2el_ms"] >= 600) == (True, True)
    assert result["mean_tpot_ms"] == pytest.approx(result["mean_itl_ms"] / 4)


async def test_failures_are_counted_by_cause_and_unmeasured_values_are_null(mock, bench):
    async def script(number, _body):
        for step in [
            [503],
            [b"data: {broken\n\n"],
            [text("a")],
            [event(error={"message": "no"})],
            [60.0],
        ][number]:
            yield step

    status, result, output = await bench(
        *(await mock(script))[0], "--num-prompts", 5, "--timeout", 2
    )
    assert result["failures"] == dict.fromkeys(
        ("http_503", "broken_event", "no_end", "error_event", "timeout"), 1
    )
    assert (status, result["completed"], result["failed"], "http_503" in output) == (1, 0, 5, True)
    assert {value for key, value in result.items() if key.endswith("_ms")} == {None}


async def test_one_token_an_infinite_rate_the_database_file_and_no_secret(
    mock, bench, tmp_path, monkeypatch
):
    async def script(_number, _body):
        yield text("a", finish_reason="length", token_ids=[7])

    monkeypatch.setenv("SAVE_TO_PYTORCH_BENCHMARK_FORMAT", "1")
    secrets = ["--api-key", "sesame", "--metadata", "HF_TOKEN=sesame", "gpu=none", "completed=9"]
    status, result, _ = await bench(*(await mock(script))[0], "--num-prompts", 1, *secrets)
    assert (status, result["request_rate"], result["gpu"], result["format_version"]) == (
        0,
        "inf",
        "none",
        1,
    )
    assert (result["completed"], result["total_output_tokens"], result["total_input_tokens"]) == (
        1,
        1,
        None,
    )
    assert (result["mean_tpot_ms"], result["std_ttft_ms"]) == (None, 0)
    database = (tmp_path / "new folder/result.pytorch.json").read_text()
    first = strictly(database)[0]
    assert first["metric"]["benchmark_values"] == [result[first["metric"]["name"]]]
    assert first["benchmark"]["extra_info"]["args"]["request_rate"] == "inf"
    assert "sesame" not in database + json.dumps(result)


def test_an_unwritable_result_is_refused_before_the_run(tmp_path, capsys):
    (tmp_path / "file").touch()
    flags = ["--model", "m", "--port", 1, "--save-result", "--result-dir", tmp_path / "file/below"]
    status, output, errors = in_process(capsys, "bench", "serve", *flags)
    assert (status, output, "cannot be written" in errors) == (2, "", True)


async def test_ctrl_c_saves_what_was_measured(mock, bench):
    async def script(number, _body):
        yield 0.0 if number < 3 else 60.0
        yield text("a") + ending(1)

    async def interrupt(process):
        await until(lambda: len(bodies) == 4)
        process.send_signal(signal.SIGINT)

    flags, bodies = await mock(script)
    status, result, _ = await bench(*flags, "--max-concurrency", 1, while_running=interrupt)
    assert (status, result["partial"], result["completed"], result["failed"]) == (130, True, 3, 0)


async def test_a_cap_under_a_fixed_rate_is_flagged_and_timed_from_the_schedule(mock, bench):
    async def script(_number, _body):
        yield 0.1
        yield text("a") + ending(1)

    flags = [
        *(await mock(script))[0],
        "--num-prompts",
        8,
        "--request-rate",
        1000,
        "--max-concurrency",
        1,
    ]
    _, result, output = await bench(*flags)
    assert result["mean_scheduled_ttft_ms"] > result["mean_ttft_ms"] + 300
    assert (result["client_limited"], "--max-concurrency: it held requests back" in output) == (
        True,
        True,
    )


async def test_a_thousand_streams_at_once(mock, bench):
    async def script(number, _body):
        yield text("a")
        if number == 999:
            everyone.set()
        await everyone.wait()
        yield text("b") + ending(2)

    raise_open_file_limit()
    everyone = asyncio.Event()
    status, result, _ = await bench(
        *(await mock(script))[0], "--num-prompts", 1000, "--timeout", 60
    )
    assert (status, result["completed"], result["max_concurrent_requests"]) == (0, 1000, 1000)


async def test_a_client_that_cannot_keep_up_says_so():
    async def send(_index, _into):
        await asyncio.sleep(0.02)
        time.sleep(0.1)

    run = await offer(send, [0] * 3, Traffic(concurrency=1), asyncio.Event())
    assert [limit.partition(":")[0] for limit in run.client_limits] == ["its CPU"]


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_arrivals(burstiness, spread):
    times = list(arrival_times(5000, Traffic(rate=10, burstiness=burstiness), seed=0))
    gaps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]  # noqa: RUF007
    assert (times[-1], statistics.pstdev(gaps) * 10) == pytest.approx((500, spread), abs=0.1)


async def test_a_sweep_finds_the_best_point_within_the_goal_and_determinism_is_counted(mock, bench):
    active = 0

    async def script(_number, body):
        nonlocal active
        active += 1
        await asyncio.sleep(0.15)
        is_crowded = active > 4
        await asyncio.sleep(1.0 if is_crowded else 0.01)
        active -= 1
        yield text(f"{body['seed']} {is_crowded}") + ending(1)

    sweep = ["--sweep-concurrency", "1,4,8", "--goodput", "ttft:1000", "--check-determinism", 2]
    status, result, _ = await bench(*(await mock(script))[0], "--num-prompts", 8, *sweep)
    assert (status, result["best"], result["max_concurrency"]) == (0, 1, 4)
    assert [point["determinism"]["equal"] for point in result["sweep"]] == [2, 2, 0]


async def test_repeated_runs_hit_no_cache_by_accident(fleet, tiny, bench, tmp_path):
    server = (await fleet.serving(engines.native(tiny))).server
    sentence = "the quick brown fox jumps over the lazy dog and the owl " * 4
    (tmp_path / "own.jsonl").write_text(json.dumps({"prompt": sentence}) + "\n")
    (tmp_path / "shared.json").write_text(
        json.dumps([{"conversations": [{"value": sentence}] * 2}])
    )
    over_grpc = ["--backend", "grpc", "--base-url", server.grpc_address]
    prefixes = [
        "--dataset-name",
        "prefix_repetition",
        "--prefix-repetition-num-prefixes",
        1,
        "--input-len",
        64,
    ]
    for flags, shares in (
        ([*over_grpc, "--input-len", 64], [0, 0]),
        (["--base-url", server.url, "--input-len", 64, "--reuse-prompts"], [0, 0.75]),
        ([*over_grpc, *prefixes], [0.25, 0.25]),
        (
            [*over_grpc, "--dataset-name", "custom", "--dataset-path", tmp_path / "own.jsonl"],
            [0, 0],
        ),
        (
            [*over_grpc, "--dataset-name", "sharegpt", "--dataset-path", tmp_path / "shared.json"],
            [0, 0],
        ),
    ):
        common = [
            "--tokenizer",
            tiny,
            "--num-prompts",
            2,
            "--output-len",
            3,
            "--max-concurrency",
            1,
        ]
        assert [(await bench(*flags, *common))[1]["cached_share"] for _ in shares] == shares
