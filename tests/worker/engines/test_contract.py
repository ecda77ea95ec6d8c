"""What every engine must do behind a worker. docs/engines.md says how to run it."""

import asyncio
import json
import os
import re
import signal

import jsonschema
import openai
import psutil
import pytest

from benchmarks.processes import Processes, free_port, wait_for
from tests.support import checkpoints
from tests.support.programs import run, tokenway
from tokenway import AsyncClient, Client, TokenwayError

pytestmark = [pytest.mark.peer, pytest.mark.timeout(900)]

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
COMMON = {"dtype": "float32", "trust_remote_code": True, "max_model_len": 512}
OWN = {
    "native": {},
    "vllm": {"enforce_eager": True, "seed": 1234, "kv_cache_memory_bytes": 2**29},
    "sglang": {"random_seed": 1234},
}
OWN["vllm"]["structured_outputs_config"] = {"backend": "guidance", "disable_any_whitespace": True}


def python_of(engine):
    variable = f"{engine.upper()}_PYTHON"
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def start_worker(processes, folder, engine):
    (sidecar := folder / f"{engine}.json").write_text(json.dumps(COMMON | OWN[engine]))
    python = [python_of(engine), "-m", "tokenway_tools"] if engine != "native" else None
    flags = ["--engine", engine, "--extra-engine-args", sidecar]
    if python is None:
        return processes.worker(checkpoints.SMOL, *flags)
    worker = processes.start(
        *python, "worker", checkpoints.SMOL, *flags, "--port", port := free_port()
    )
    worker.grpc = f"127.0.0.1:{port}"
    return worker


@pytest.fixture(scope="module", params=os.environ.get("ENGINES", "native vllm").split())
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with Processes(folder) as processes:
        worker = start_worker(processes, folder, request.param)
        router = processes.router([worker.grpc])
        worker.wait_for(lambda: router.events("worker joined"), seconds=800)
        router.worker, router.engine = worker, request.param
        yield router


@pytest.fixture
def client(served):
    with Client(served.grpc) as connected:
        yield connected


def test_the_sidecar_reaches_the_engine(served, client):
    assert "float32" in client.list_workers()[0].engine
    assert client.list_models()[0].max_model_len == 512
    if served.engine == "vllm":  # Its engine process logs the configuration that it was given.
        for setting in (
            "dtype=torch.float32",
            "trust_remote_code=True",
            "seed=1234",
            "backend='guidance'",
        ):
            assert setting in served.worker.output()


def test_streaming_and_stopping(client):
    with client.stream(CHAT, temperature=0, max_tokens=7) as stream:
        assert len(list(stream)) > 1
    assert (stream.answer.text, stream.answer.finish_reason) == (
        "The capital of France is Paris.",
        "length",
    )
    assert client.generate(CHAT, temperature=0, stop=" is").text == "The capital of France"
    assert (
        client.generate(CHAT, temperature=0, stop_token_ids=client.tokenize(" of")).text
        == "The capital"
    )
    ends = {"logit_bias": {2: 100}, "max_tokens": 6}
    options = ({}, {"min_tokens": 3}, {"ignore_eos": True})
    assert [len(client.generate(CHAT, **ends, **each).token_ids) for each in options] == [1, 4, 6]


def test_sampling_fields(client):
    def text(**sampling):
        return client.generate("one one one one", max_tokens=30, ignore_eos=True, **sampling).text

    greedy = text(temperature=0)
    assert (
        text(seed=1, temperature=1.5)
        == text(seed=1, temperature=1.5)
        != text(seed=2, temperature=1.5)
    )
    assert [text(**narrow) for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1})] == [
        greedy
    ] * 3
    for penalty in ("repetition_penalty", "frequency_penalty"):
        assert text(temperature=0, **{penalty: 2}) != greedy


def test_logprobs(client):
    answer = client.generate(CHAT, temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=1)
    assert [entry.chosen.token_id for entry in answer.logprobs] == answer.token_ids
    assert all(
        e.top[0] == e.chosen and e.top[1].logprob < e.chosen.logprob < 0 for e in answer.logprobs
    )
    scored = client.generate(
        client.tokenize(CHAT) + answer.token_ids, max_tokens=0, prompt_logprobs=0
    )
    assert (scored.token_ids, len(scored.prompt_logprobs)) == ([], len(answer.prompt_logprobs) + 3)
    expected = [entry.chosen.logprob for entry in answer.logprobs]
    assert [entry.chosen.logprob for entry in scored.prompt_logprobs[-3:]] == pytest.approx(
        expected, abs=1e-3
    )


def test_structured_output(served, client):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    jsonschema.validate(
        json.loads(client.generate(CHAT, json_schema=schema, temperature=0).text), schema
    )
    assert re.fullmatch("[0-9]{3}", client.generate(CHAT, regex="[0-9]{3}").text)
    assert client.generate(CHAT, choice=["a (b)", "c"]).text in ("a (b)", "c")
    forced = client.generate(CHAT, tools=[{"name": "f", "parameters": schema}], tool_choice="f")
    assert [call.name for call in forced.tool_calls] == ["f"]
    with (
        openai.OpenAI(base_url=f"{served.http}/v1", api_key="none") as official,
        pytest.raises(openai.BadRequestError),
    ):
        official.completions.create(
            model=checkpoints.SMOL, prompt="a", extra_body={"guided_json": {"type": "nothing"}}
        )


def test_what_the_engine_cannot_do_is_refused_by_name(served, client):
    if served.engine == "native":
        assert client.generate(CHAT, priority=1, max_tokens=1).reproducible
        return
    assert not client.generate(CHAT, max_tokens=1).reproducible
    with pytest.raises(TokenwayError, match="INVALID_ARGUMENT: priority is not supported"):
        client.generate(CHAT, priority=1)


async def test_load_and_cancellation(served):
    async def load():
        return (await client.list_workers())[0].load

    async with AsyncClient(served.grpc) as client:
        streams = [
            client.stream([100 + n] * 200, max_tokens=300, ignore_eos=True) for n in range(3)
        ]
        await asyncio.gather(*(anext(stream) for stream in streams))
        await anext(streams[0])
        assert ((await load()).running, (await load()).used_blocks > 0) == (3, True)
        for stream in streams:
            await stream.close()
        # Blocks are the engine's own count, and 300 more tokens would take far longer than this.
        for _ in range(5):
            await client.generate("a", max_tokens=2)
        await asyncio.sleep(1)
        assert ((await load()).running, (await load()).used_blocks) == (0, 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM])
def test_an_answer_outlives_its_worker_and_no_process_does(served, processes, tmp_path, fault):
    worker = served.worker
    if worker.popen.poll() is not None:
        worker.start()
    standby = start_worker(processes, tmp_path, "native")
    router = processes.router([worker.grpc, standby.grpc], "--routing", "round-robin")
    worker.wait_for(lambda: len(router.events("worker joined")) == 2, seconds=800)
    family = psutil.Process(worker.pid).children(recursive=True)
    assert bool(family) == (served.engine != "native")
    options = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
    with Client(router.grpc) as client:
        for _ in range(4):
            stream = client.stream(f"{_} is a number. The history of France", **options)
            next(stream)
            if any(
                each.address == worker.grpc and each.load.running for each in client.list_workers()
            ):
                break
            list(stream)
        worker.signal(fault)
        list(stream)
    answer, is_native = stream.answer, served.engine == "native"
    assert (len(answer.token_ids), answer.reproducible) == (60, is_native)
    assert answer.migration_count == (is_native or fault == signal.SIGKILL)
    assert worker.popen.wait(60) == (0 if fault == signal.SIGTERM else -fault)
    wait_for(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family), 20
    )


@pytest.mark.parametrize(
    ("engine", "good", "bad", "causes"),
    [
        (
            "vllm",
            {
                "quantization": "awq",
                "compilation_config": {"cudagraph_capture_sizes": [1]},
                "dtype": "Half",
            },
            {
                "max_num_seq": 1,
                "seed": "1",
                "compilation_config": {"backnd": "x"},
                "speculative_config": {"num_speculative_token": 1},
                "distributed_executor_backend": "ray",
            },
            [
                "mean max_num_seqs?",
                "seed: must be an integer",
                "mean backend?",
                "mean num_speculative_tokens?",
                "one machine",
            ],
        ),
        (
            "sglang",
            {
                "mem_fraction_static": 0.8,
                "max_model_len": 99,
                "schedule_policy": "lpm",
                "tp_size": 2,
            },
            {"mem_fraction": 0.8, "tp_size": True, "schedule_policy": "best", "is_embedding": True},
            [
                "mean mem_fraction_static?",
                "tp_size: must be an integer",
                "schedule_policy: must be",
                "generates text",
            ],
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_arguments_are_checked_against_the_engines_own_class(tmp_path, engine, good, bad, causes):
    def check(values):
        (tmp_path / "args.json").write_text(json.dumps(values))
        return tokenway(
            "check", tmp_path / "args.json", "--engine", engine, "--python", python_of(engine)
        )

    accepted, refused = check(good), check(bad)
    assert (accepted.returncode, refused.returncode) == (0, 2), accepted.stderr
    assert all(name in accepted.stdout for name in good)
    assert all(cause in refused.stderr for cause in [*causes, str(tmp_path / "args.json")]), (
        refused.stderr
    )


def test_serve_runs_the_engine_in_its_own_environment_and_needs_a_tokenizer(tmp_path, tiny):
    (checkpoints.copy(tiny, tmp_path / "model") / "tokenizer.json").unlink()
    flags = ["--engine", "vllm", "--python", python_of("vllm"), "--grpc-port", 0, "--http-port", 0]
    done = tokenway("serve", tmp_path / "model", *flags)
    assert (done.returncode, "has no tokenizer.json" in done.stderr) == (2, True)


SGLANG_SAMPLING = """
from sglang.srt.sampling.sampling_params import SamplingParams
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_common.link.worker_pb2 import Job
from tokenway_worker.engines.external.sglang_engine import sampling_parameters

lengths = {"max_tokens": 5, "min_tokens": 1, "stop_token_ids": [2]}
for kind in (None, {"regex": "a"}, {"json_schema": "{}"}, {"choice": {"options": ["a.", "b"]}}):
    job = Job(**lengths, sampling=NEUTRAL_SAMPLING, constraint=kind)
    job.sampling.logit_bias[3] = 1
    parameters = SamplingParams(**sampling_parameters(job, [2]))
    parameters.verify(100)
print(parameters.regex, parameters.ignore_eos, parameters.max_new_tokens)
"""


def test_sglangs_own_class_accepts_the_sampling_parameters():
    done = run(python_of("sglang"), "-c", SGLANG_SAMPLING)
    assert done.stdout.splitlines()[-1:] == [r"(a\.|b) False 5"], done.stderr
