"""What a new user does."""

import json
import sys
import zipfile

import jsonschema

from tests.support import checkpoints
from tests.support.programs import ROOT, program, run, tokenway

QUESTION = "What is the capital of France?"


def test_chat_streams_an_answer(smol):
    options = ["--target", smol.grpc, "--temperature", 0, "--max-tokens", 12]
    assert "Paris" in tokenway("chat", QUESTION, *options).stdout
    assert "Paris" in tokenway("chat", *options, input=QUESTION).stdout
    failed = tokenway("chat", QUESTION, "--target", "127.0.0.1:1")
    assert (failed.returncode, failed.stderr.count("\n"), "UNAVAILABLE" in failed.stderr) == (
        1,
        1,
        True,
    )


def test_grpcurl_needs_only_reflection(smol):
    request = {
        "chat": {"messages": [{"role": "user", "content": QUESTION}]},
        "sampling": {"temperature": 0},
    }
    request["stopping"] = {"max_tokens": 12}
    method = "tokenway.v1.InferenceService/Generate"
    done = run(program("grpcurl"), "-plaintext", "-d", json.dumps(request), smol.grpc, method)
    events = json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")
    assert "Paris" in "".join(event.get("delta", {}).get("text", "") for event in events)


def test_the_smallest_real_sidecar_serves_in_float16():
    flags = ["--extra-engine-args", ROOT / "examples/engine-args.json"]
    flags += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}']
    done = tokenway("serve", checkpoints.SMOL, "--prompt", QUESTION, *flags)
    assert (done.returncode, "Paris" in done.stdout) == (0, True)
    assert "native, float16" in done.stderr
    logs = [json.loads(line) for line in done.stderr.splitlines()]
    assert not any(line.get("grpc", "").endswith(":50051") for line in logs)
    ended = [
        (line["service"], line["request_id"]) for line in logs if line["event"] == "request ended"
    ]
    assert (len({service for service, _ in ended}), len({request for _, request in ended})) == (
        2,
        1,
    )


def test_the_wheel_works_alone_and_names_the_missing_extra(tmp_path, smol):
    built = run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = (
        "import sys; sys.modules.update(torch=None, numba=None, numpy=None);"
        "import tokenway_router.app;"
        f"assert tokenway_router.__file__.startswith({str(tmp_path)!r});"
        "from tokenway_tools.cli.main import main; main()"
    )
    python = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert (
        run(sys.executable, "-c", script, "status", "--target", smol.grpc, **python).returncode == 0
    )
    refused = run(sys.executable, "-c", script, "worker", "any/model", **python)
    assert (refused.returncode, "tokenway[worker]" in refused.stderr) == (2, True)


def test_the_schema_and_the_reference_table_are_current():
    assert run(sys.executable, ROOT / "scripts/generate_reference.py", "--check").returncode == 0
    schema = json.loads((ROOT / "deploy/engine-args.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(json.loads((ROOT / "deploy/engine-args.json").read_text()))
    assert not any(validator.is_valid(bad) for bad in ({"max_num_seq": 1}, {"max_num_seqs": 0}))
