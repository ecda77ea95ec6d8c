"""Changing `tokenway serve` while it serves."""

import contextlib
import itertools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.processes import TOKENWAY, free_port, wait_for
from tests.support.programs import in_process
from tests.tools.supervisor.scripted_worker import interpreter, write_model
from tokenway import Client, TokenwayError
from tokenway.errors import Reason

ADMIN_KEY = "key-of-the-operator"
OLD_KEY = "key-that-is-retired"
NEW_KEY = "key-that-replaces-it"


def write_keys(path, *keys):
    tenants = {"ops": {"keys": [ADMIN_KEY], "admin": True}, "app": {"keys": keys}}
    path.write_text(json.dumps({"tenants": tenants}))
    return path


def write_deployment(folder, *models):
    """Each model runs on the scripted engine, from the folder of its name."""
    python = str(interpreter(folder))
    path = folder / "deployment.json"
    path.write_text(json.dumps({"models": [{"python": python, **model} for model in models]}))
    return path


def with_gpus(folder, count):
    """The environment of a machine that seems to have these cards."""
    program = folder / "nvidia-smi"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    return {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def worker_pids(serve):
    return [event["pid"] for event in serve.events("worker started")]


def history(serve):
    """The workers' starts and ends, in order."""
    names = {"worker started": "start", "worker draining": "stop"}
    lines = serve.output().splitlines()
    return [word for line in lines for name, word in names.items() if f'"{name}"' in line]


@contextlib.contextmanager
def steady_load(ask, users=3):
    """Has users ask without a pause, and gives each one's answers. A failure fails the test."""
    done = threading.Event()
    answers = [[] for _ in range(users)]

    def keep_asking(own):
        while not done.is_set():
            own.append(ask())

    def wait_for_more():
        counts = [len(own) for own in answers]
        for task, own, count in zip(tasks, answers, counts, strict=True):
            wait_for(lambda: task.done() or len(own) > count + 2)  # noqa: B023

    with ThreadPoolExecutor(users) as pool:
        tasks = [pool.submit(keep_asking, own) for own in answers]
        try:
            wait_for_more()
            yield answers
            wait_for_more()
        finally:
            done.set()
    for task in tasks:
        task.result()


def runs_of(values):
    """The values without their immediate repeats."""
    return [value for value, _ in itertools.groupby(values)]


@pytest.mark.slow
def test_keys_sidecar_and_weights_change_at_once_under_load(processes, tiny, tmp_path, capsys):
    from safetensors.numpy import load_file, save_file

    model = shutil.copytree(tiny, tmp_path / "model")
    keys = write_keys(tmp_path / "keys.json", OLD_KEY)
    sidecar = tmp_path / "args.json"
    sidecar.write_text('{"num_gpu_blocks_override": 256}')
    serve = processes.serve(model, "--api-keys", keys, "--extra-engine-args", sidecar)
    client = processes.enter_context(Client(serve.grpc, api_key=ADMIN_KEY, resume_timeout=0))

    def ask():
        answer = client.generate("the", seed=1, max_tokens=200, ignore_eos=True)
        assert answer.reproducible
        return answer.text, answer.fingerprint

    with steady_load(ask) as answers:
        write_keys(keys, NEW_KEY)
        sidecar.write_text('{"override_generation_config": {"temperature": 0.5}}')
        weights = load_file(model / "model.safetensors")
        weights["lm_head.weight"] *= -1
        save_file(weights, tmp_path / "new.safetensors")
        (tmp_path / "new.safetensors").replace(model / "model.safetensors")
        status, output, errors = in_process(
            capsys, "reload", "--target", serve.grpc, "--api-key", ADMIN_KEY
        )

    assert status == 0, errors
    assert "the keys file has changed" in output
    assert "override_generation_config" in output
    before, after = runs_of(answers[0])
    assert all(runs_of(own) == [before, after] for own in answers)
    assert before[0] != after[0]
    assert before[1] != after[1]
    assert not psutil.pid_exists(worker_pids(serve)[0])
    with Client(serve.grpc, api_key=NEW_KEY) as newcomer:
        assert newcomer.list_models()[0].default_sampling.temperature == 0.5
    with Client(serve.grpc, api_key=OLD_KEY) as retired, pytest.raises(TokenwayError) as refusal:
        retired.list_models()
    assert refusal.value.reason is Reason.INVALID_API_KEY


@pytest.mark.slow
def test_a_refused_reload_changes_nothing(processes, tmp_path, capsys):
    write_model(tmp_path / "a", answer="the fox")
    keys = write_keys(tmp_path / "keys.json", OLD_KEY)
    deployment = write_deployment(tmp_path, {"model": "a"})
    serve = processes.serve(deployment, "--api-keys", keys)
    client = processes.enter_context(Client(serve.grpc, api_key=OLD_KEY))
    write_keys(keys, NEW_KEY)

    def assert_refused(cause):
        status, _, errors = in_process(
            capsys, "reload", "--target", serve.grpc, "--api-key", ADMIN_KEY
        )
        assert status == 2
        assert cause in errors
        assert client.generate("x").text == "the fox"
        assert [model.name for model in client.list_models()] == ["a"]

    write_deployment(tmp_path, {"model": "a", "engine_args": {"max_num_seq": 1}})
    assert_refused("did you mean max_num_seqs?")
    write_deployment(tmp_path, {"model": "a", "resources": {"cpus": 10_000}})
    assert_refused("needs 10000 core(s)")
    deployment.write_text('{"models": {"model": "a"}, "http_options": {"host": "localhost"}}')
    assert_refused("only with a restart")

    write_model(tmp_path / "a", answer="the dog")
    gate = tmp_path / "gate"
    write_model(tmp_path / "b", wait_for=str(gate), error="a shard is cut short")
    write_deployment(tmp_path, {"model": "a", "stop": ["fox"]}, {"model": "b"})
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(assert_refused, "b cannot load: a shard is cut short")
        try:
            serve.wait_for(lambda: len(serve.events("worker joined")) == 2)
            assert client.generate("x").text == "the fox"  # Although its successor is ready.
        finally:
            gate.touch()
    refused.result()
    assert [psutil.pid_exists(pid) for pid in worker_pids(serve)] == [True, False, False]

    # A router that is started again gets the keys that are in force, and not those in the file.
    (router,) = [c for c in psutil.Process(serve.pid).children() if "router" in c.cmdline()]
    router.kill()
    serve.wait_for(lambda: len(serve.events("router listening")) == 2)
    assert client.generate("x").text == "the fox"


@pytest.mark.slow
def test_sighup_adds_and_removes_models_and_rolls_only_what_changed(processes, tmp_path):
    for name in "abc":
        write_model(tmp_path / name, answer=f"the {name} fox")
    serve = processes.serve(write_deployment(tmp_path, {"model": "a"}, {"model": "b"}))
    client = processes.enter_context(Client(serve.grpc))
    assert client.reload() == []

    write_deployment(tmp_path, {"model": "c"}, {"model": "a", "stop": [" fox"]})
    serve.signal(signal.SIGHUP)
    serve.wait_for(lambda: len(serve.events("reloaded")) == 2)

    assert serve.events("reloaded")[1]["changes"] == ["b: removed", "c: added", "a: changed stop"]
    assert [psutil.pid_exists(pid) for pid in worker_pids(serve)] == [True, False, True]
    assert client.generate("x", model="a").text == "the a"
    assert client.generate("x", model="c").text == "the c fox"
    with pytest.raises(TokenwayError) as refusal:
        client.generate("x", model="b")
    assert refusal.value.reason is Reason.MODEL_NOT_FOUND


@pytest.mark.slow
def test_an_answer_outlasts_a_roll_and_a_drained_worker_is_replaced(processes, tmp_path, capsys):
    write_model(tmp_path / "a", answer="the quick fox", hold_at=1)
    serve = processes.serve(write_deployment(tmp_path, {"model": "a"}), "--drain-timeout", 0)
    client = processes.enter_context(Client(serve.grpc))
    with client.stream("x") as begun:
        next(begun)
        write_model(tmp_path / "a", answer="the lazy dog")
        serve.signal(signal.SIGHUP)
        serve.wait_for(lambda: client.generate("x", max_tokens=1).version != begun.answer.version)
        assert client.generate("x").text == "the lazy dog"
        os.kill(worker_pids(serve)[0], signal.SIGUSR1)
        list(begun)
    assert begun.answer.text == "the quick fox"
    serve.wait_for(lambda: serve.events("reloaded"))

    (worker,) = client.list_workers()
    _, shown, _ = in_process(capsys, "status", "--target", serve.grpc)
    assert shown.count(worker.version) == 2
    with steady_load(lambda: client.generate("x")):
        status, _, errors = in_process(capsys, "drain", worker.address, "--target", serve.grpc)
        assert status == 0, errors
    assert history(serve) == ["start", "start", "stop", "stop", "start"]


@pytest.mark.slow
def test_without_a_spare_card_replicas_roll_one_at_a_time(processes, tmp_path):
    write_model(tmp_path / "a", answer="the fox")
    deployment = write_deployment(tmp_path, {"model": "a", "replicas": 2})
    serve = processes.serve(deployment, env=with_gpus(tmp_path, 2))
    client = processes.enter_context(Client(serve.grpc, resume_timeout=0))

    with steady_load(lambda: client.generate("x").text) as answers:
        write_model(tmp_path / "a", answer="the dog")
        assert client.reload() == ["a: replaced 2 worker(s)"]

    assert all(runs_of(own) == ["the fox", "the dog"] for own in answers)
    assert history(serve) == ["start", "start", "stop", "start", "stop", "start"]
    assert [event["device"] for event in serve.events("scripted engine loaded")] == ["cuda"] * 4


@pytest.mark.slow
def test_without_memory_for_two_requests_wait_for_the_only_replica(processes, tmp_path):
    write_model(tmp_path / "a", answer="the fox")
    write_model(tmp_path / "broken", error="a shard is cut short")
    write_model(tmp_path / "better", answer="the dog")
    deployment = write_deployment(tmp_path, {"model": "a"})
    script = (
        "from tokenway_common.service import machine; machine.available_memory = lambda: 0;"
        "from tokenway_tools.cli.main import main; main()"
    )
    port = free_port()
    serve = processes.start(
        sys.executable, "-c", script, "serve", deployment, "--grpc-port", port, "--http-port", 0
    )
    serve.wait_for(lambda: serve.events("serving"))
    client = processes.enter_context(Client(f"127.0.0.1:{port}", resume_timeout=0))

    with steady_load(lambda: client.generate("x").text) as answers:
        write_deployment(tmp_path, {"model": "broken", "name": "a"})
        with pytest.raises(TokenwayError, match="a shard is cut short"):
            client.reload()
        assert client.generate("x").text == "the fox"
        write_deployment(tmp_path, {"model": "better", "name": "a"})
        client.reload()

    assert all(runs_of(own) == ["the fox", "the dog"] for own in answers)
    assert history(serve) == ["start", "stop", "start", "start", "stop", "start"]
    serve.signal(signal.SIGTERM)
    assert serve.popen.wait(30) == 0


@pytest.mark.slow
def test_a_model_at_zero_that_cannot_load_says_why_until_it_is_mended(processes, tmp_path, capsys):
    write_model(tmp_path / "a", error="a shard is cut short")
    model = {"model": "a", "autoscaling": {"min_replicas": 0}}
    serve = processes.serve(write_deployment(tmp_path, model))
    client = processes.enter_context(Client(serve.grpc))

    for _ in range(2):
        with pytest.raises(TokenwayError, match="a shard is cut short"):
            client.generate("x", timeout=30)
    _, shown, _ = in_process(capsys, "status", "--target", serve.grpc)
    assert "a shard is cut short" in shown

    write_model(tmp_path / "a", answer="the fox")
    client.reload()
    assert client.generate("x").text == "the fox"


@pytest.mark.slow
def test_a_closed_terminal_ends_serve(tmp_path):
    write_model(tmp_path / "a", answer="the fox")
    deployment = write_deployment(tmp_path, {"model": "a", "autoscaling": {"min_replicas": 0}})
    terminal, its_end = pty.openpty()
    command = [*TOKENWAY, "serve", deployment, "--grpc-port=0", "--http-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=its_end) as serve:
        try:
            assert b"is ready" in serve.stdout.readline()
            os.close(its_end)
            os.close(terminal)
            serve.send_signal(signal.SIGHUP)
            assert serve.wait(30) == 0
        finally:
            serve.kill()
