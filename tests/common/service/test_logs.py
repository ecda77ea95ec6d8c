"""The log of real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import TOKENWAY, free_port, wait_for
from tests.support.programs import ROOT, run
from tokenway import Client
from tokenway.probe import is_serving

PREAMBLE = """
import asyncio, logging, structlog, warnings
from tokenway_common.service.logs import configure_logging
configure_logging("test")
log = structlog.get_logger()
"""
LIBRARIES = """
secret = "ses" + "ame"
logging.getLogger("aiohttp.server").error("Error handling request from %s", secret)
logging.getLogger("aiohttp.server").error(f"Wanted a response, got {secret.encode()!r}")
logging.getLogger("unheard.of").error(ValueError(secret))
try:
    try:
        {}[secret]
    except KeyError as error:
        raise ValueError(secret) from error
except ValueError:
    logging.getLogger("grpc._cython").exception("Unexpected error")
    log.exception("request failed")

async def fail_in_a_callback():
    asyncio.get_running_loop().call_soon(int, secret)
    await asyncio.sleep(0)

asyncio.run(fail_in_a_callback())
logging.getLogger("huggingface_hub.utils").warning("Retrying in %ss", 2)
warnings.warn("deprecated")
"""
WORKER = """
import sys
from tests.support.engines import Scripted
from tokenway_worker.service.app import Worker, WorkerSettings
from tokenway_common.service.lifecycle import termination_event

async def serve():
    worker = Worker(WorkerSettings(port=int(sys.argv[1]), metrics_port=int(sys.argv[2])))
    await worker.listen()
    await worker.serve(lambda: asyncio.sleep(0, Scripted()), termination_event())

asyncio.run(serve())
"""


def logged_by(script):
    done = run(sys.executable, "-c", PREAMBLE + script)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stderr.splitlines()]


def test_every_line_is_json_of_bounded_size_and_the_last_is_written_at_exit():
    script = """
for number in range(3000):
    log.info("counted", number=number)
log.debug("hidden")
log.warning("odd", name="a\\udcff\\n", long="x" * 10**6, object=range(3))
"""
    *counted, odd = logged_by(script)
    assert [line["number"] for line in counted] == list(range(3000))
    assert odd["name"] == "a\\xff\n"
    assert len(odd["long"]) < 20_000
    assert odd["object"] == "range(0, 3)"
    assert odd["level"] == "warning"
    assert odd["service"] == "test"


def test_no_value_from_a_request_reaches_the_log_through_a_library_or_an_exception():
    lines = logged_by(LIBRARIES)
    assert "sesame" not in json.dumps(lines)
    *withheld, retrying, warning = lines
    assert [line["event"] for line in withheld] == [
        "Error handling request from %s",
        "Wanted a response, got",
        "ValueError",
        "Unexpected error",
        "request failed",
        "Exception in callback int",
    ]
    assert "KeyError\nwhich led to:" in withheld[3]["exception"]
    assert withheld[3]["exception"].endswith("ValueError")
    assert retrying["event"] == "Retrying in 2s"
    assert "deprecated" in warning["event"]


@contextlib.contextmanager
def failing_log(failure):
    """A descriptor that cannot be written to."""
    if failure == "full disk":
        if not os.path.exists("/dev/full"):
            pytest.skip("there is no /dev/full")
        with open("/dev/full", "wb") as disk:
            yield disk.fileno()
        return
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb"):
        if failure == "closed pipe":
            reader.close()
        else:
            os.set_blocking(writing, False)
            os.write(writing, bytes(2**22))
            os.set_blocking(writing, True)
        yield writing


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def started(log, *command):
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=ROOT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield started


def metric(port, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return next(family.samples[0].value for family in families if family.name == name)


def answers_requests(port):
    address = f"127.0.0.1:{port}"
    wait_for(lambda: is_serving(address))
    with Client(address) as client:
        for _ in range(20):
            assert client.generate("a", max_tokens=2, timeout=30).finish_reason


def stops_cleanly(*processes):
    for process in processes:
        process.send_signal(signal.SIGTERM)
    for process in processes:
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    "failure",
    [
        "closed pipe",
        pytest.param("full pipe", marks=pytest.mark.slow),
        pytest.param("full disk", marks=pytest.mark.slow),
    ],
)
def test_requests_go_on_however_the_log_fails(start, failure):
    link, metrics, grpc, http = (free_port() for _ in range(4))
    flags = ["--worker", f"127.0.0.1:{link}", "--grpc-port", grpc, "--http-port", http]
    with failing_log(failure) as log:
        worker = start(log, sys.executable, "-c", PREAMBLE + WORKER, link, metrics)
        router = start(log, *TOKENWAY, "router", *flags)
        answers_requests(grpc)
        if failure != "full pipe":  # Those lines wait in the buffer.
            wait_for(lambda: metric(metrics, "tokenway_worker_log_lines_dropped") >= 20)
            wait_for(lambda: metric(http, "tokenway_log_lines_dropped") >= 20)
        stops_cleanly(router, worker)


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["closed pipe", "full pipe"])
def test_serve_goes_on_however_its_output_fails(start, tiny, failure):
    grpc = free_port()
    flags = ["--kernels", "reference", "--grpc-port", grpc, "--http-port", 0]
    with failing_log(failure) as log:
        supervisor = start(log, *TOKENWAY, "serve", tiny, *flags)
        answers_requests(grpc)
        stops_cleanly(supervisor)
