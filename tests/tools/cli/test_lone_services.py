"""SIGHUP and the admin commands, for a router and a worker that nobody supervises."""

import json
import signal

import pytest

from benchmarks.processes import free_port
from tests.support.certificates import Authority
from tests.support.programs import in_process
from tests.tools.supervisor.scripted_worker import interpreter, write_model
from tokenway import Client, ClientTls, TokenwayError

OLD_KEY = "key-that-is-retired"
NEW_KEY = "key-that-replaces-it"


def write_keys(path, key):
    path.write_text(json.dumps({"tenants": {"ops": {"keys": [key], "admin": True}}}))


def test_a_router_reloads_whole_or_not_at_all_and_a_worker_survives_sighup(
    processes, tmp_path, capsys
):
    model = write_model(tmp_path / "weights", answer="the quick fox")
    port = free_port()
    command = [interpreter(tmp_path), "-m", "tokenway_tools", "worker", model]
    worker = processes.start(*command, "--port", port, "--served-model-name", "a")
    keys = tmp_path / "keys.json"
    write_keys(keys, OLD_KEY)
    config = tmp_path / "models.yaml"
    config.write_text("model: a")
    authority = Authority(tmp_path, "ours")
    cert, tls_key = authority.issue("server")
    flags = ["--api-keys", keys, "--config", config, "--tls-cert", cert, "--tls-key", tls_key]
    router = processes.router([f"127.0.0.1:{port}"], *flags)
    router.wait_for(lambda: router.events("worker joined"))
    reach = ["--target", router.grpc, "--tls-ca", authority.file, "--api-key"]

    def answer(key):
        with Client(router.grpc, api_key=key, tls=ClientTls(authority.file)) as client:
            return client.generate("x").text

    worker.signal(signal.SIGHUP)
    worker.wait_for(lambda: "a worker does not reload" in worker.output())

    write_keys(keys, NEW_KEY)
    config.write_text("model: a\nstop: [' fox']")
    cert.write_text("half written")
    status, _, errors = in_process(capsys, "reload", *reach, OLD_KEY)
    assert status == 2
    assert "not a PEM file" in errors
    assert answer(OLD_KEY) == "the quick fox"

    authority.issue("server")
    router.signal(signal.SIGHUP)
    router.wait_for(lambda: router.events("reloaded"))
    assert answer(NEW_KEY) == "the quick"
    with pytest.raises(TokenwayError, match="UNAUTHENTICATED"):
        answer(OLD_KEY)

    assert "workers are unchanged" not in router.output()
    config.write_text("model: other-weights\nname: a")
    assert "a: its workers are unchanged" in in_process(capsys, "reload", *reach, NEW_KEY)[1]

    status, _, errors = in_process(capsys, "drain", "127.0.0.1:1", *reach, NEW_KEY)
    assert status == 1
    assert "NOT_FOUND" in errors
    assert in_process(capsys, "drain", f"127.0.0.1:{port}", *reach, NEW_KEY)[0] == 0
    assert "draining" in in_process(capsys, "status", *reach, NEW_KEY)[1]
