"""What a new user does."""

import json
import sys
import zipfile

import jsonschema
import pytest

from benchmarks.processes import Processes
from tests.support.programs import ROOT, program, run, tokenway
from tokenway import Client

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    with Processes(tmp_path_factory.mktemp("served")) as started:
        yield started.serve(tiny)


@pytest.fixture(scope="module")
def greedy_answer(served):
    with Client(served.grpc) as client:
        chat = [{"role": "user", "content": QUESTION}]
        return client.generate(chat, temperature=0, max_tokens=12)


def test_chat_streams_an_answer_to_an_argument_or_to_standard_input(served, greedy_answer):
    options = ["--target", served.grpc, "--temperature", 0, "--max-tokens", 12]
    words = greedy_answer.text.split()
    assert words
    assert tokenway("chat", QUESTION, *options).stdout.split() == words
    assert tokenway("chat", *options, input=QUESTION).stdout.split() == words


def test_chat_without_a_router_fails_in_one_line():
    failed = tokenway("chat", QUESTION, "--target", "127.0.0.1:1")
    assert failed.returncode == 1
    assert failed.stderr.count("\n") == 1
    assert "UNAVAILABLE" in failed.stderr


def test_grpcurl_needs_only_reflection(served, greedy_answer):
    request = {
        "chat": {"messages": [{"role": "user", "content": QUESTION}]},
        "sampling": {"temperature": 0},
        "stopping": {"max_tokens": 12},
    }
    method = "tokenway.v1.InferenceService/Generate"
    done = run(program("grpcurl"), "-plaintext", "-d", json.dumps(request), served.grpc, method)
    events = json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == greedy_answer.text


def test_the_smallest_real_sidecar_serves_a_trained_model_in_float16(trained_model):
    flags = ["--extra-engine-args", ROOT / "examples/engine-args.json"]
    flags += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}']
    done = tokenway("serve", trained_model, "--prompt", QUESTION, *flags)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
    assert "native, float16" in done.stderr

    logs = [json.loads(line) for line in done.stderr.splitlines()]
    assert not any(line.get("grpc", "").endswith(":50051") for line in logs)
    ended = [line for line in logs if line["event"] == "request ended"]
    assert len({line["service"] for line in ended}) == 2
    assert len({line["request_id"] for line in ended}) == 1


def test_the_wheel_works_alone_and_names_the_missing_extra(tmp_path, served):
    built = run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = (
        "import sys; sys.modules.update(torch=None, numba=None, numpy=None);"
        "import tokenway_common, tokenway_router.app;"
        f"assert tokenway_common.__file__.startswith({str(tmp_path)!r});"
        f"assert tokenway_router.__file__.startswith({str(tmp_path)!r});"
        "from tokenway_tools.cli.main import main; main()"
    )

    def from_the_wheel(*arguments):
        env = {"PYTHONPATH": str(tmp_path / "site")}
        return run(sys.executable, "-c", script, *arguments, cwd=tmp_path, env=env)

    assert from_the_wheel("status", "--target", served.grpc).returncode == 0
    refused = from_the_wheel("worker", "any/model")
    assert refused.returncode == 2
    assert "tokenway[worker]" in refused.stderr


def test_the_generated_schema_and_tables_are_current():
    assert run(sys.executable, ROOT / "scripts/generate_reference.py", "--check").returncode == 0


def test_the_schema_tells_a_good_sidecar_from_a_bad_one():
    schema = json.loads((ROOT / "deploy/engine-args.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(json.loads((ROOT / "deploy/engine-args.json").read_text()))
    assert not validator.is_valid({"max_num_seq": 1})
    assert not validator.is_valid({"max_num_seqs": 0})
