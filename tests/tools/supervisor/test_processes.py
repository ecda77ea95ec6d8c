"""Faults in real processes."""

import asyncio
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from benchmarks.processes import free_port, wait_for
from tests.support.programs import ROOT, program, run, tokenway
from tests.support.proxy import Proxy
from tokenway import AsyncClient, Client
from tokenway.v1 import fleet_pb2

pytestmark = pytest.mark.slow

LONG = {"seed": 1, "max_tokens": 2000, "ignore_eos": True, "repetition_penalty": 1.1}
SMALL = ["--num-threads", 1, "--num-gpu-blocks-override", 256]


def ready_count(client):
    return sum(worker.state == fleet_pb2.WORKER_STATE_READY for worker in client.list_workers())


def is_idle(client):
    return not any(worker.load.running for worker in client.list_workers())


def disturbed(client, fault):
    """The answer to a long request, during which `fault` is called."""
    with client.stream("the", **LONG) as stream:
        next(stream)
        fault()
        for _ in stream:
            pass
    return stream.answer


def test_workers_and_routers_that_die_freeze_and_drain(processes, tiny):
    workers = {w.grpc: w for w in (processes.worker(tiny, *SMALL) for _ in range(2))}
    routers = [
        processes.router(list(workers), "--worker-silence", 1, "--drain-timeout", 0)
        for _ in range(3)
    ]
    for router in routers:
        router.wait_until_ready()
    with Client([router.grpc for router in routers]) as client:
        expected = client.generate("the", **LONG)
        for number in (signal.SIGKILL, signal.SIGTERM):
            router = routers.pop(0)
            assert disturbed(client, lambda: router.signal(number)).text == expected.text  # noqa: B023
            assert router.popen.wait(30) == (0 if number == signal.SIGTERM else -number)
        for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM):
            wait_for(lambda: ready_count(client) == 2 and is_idle(client))
            hit = []

            def fault(number=number, hit=hit):
                hit += [workers[w.address] for w in client.list_workers() if w.load.running]
                hit[0].signal(number)

            answer = disturbed(client, fault)
            assert answer.text == expected.text
            assert answer.migration_count == 1
            assert answer.reproducible
            if number == signal.SIGSTOP:
                hit[0].signal(signal.SIGCONT)
            elif number == signal.SIGKILL:
                hit[0].popen.wait()
                hit[0].start()
        assert hit[0].popen.wait(30) == 0


async def test_a_real_worker_behind_a_cut_proxy(processes, tiny, fleet):
    worker = await asyncio.to_thread(processes.worker(tiny, *SMALL).wait_until_ready)
    proxy = await fleet.enter_async_context(Proxy(worker.grpc))
    client = fleet.client(await fleet.router(proxy))
    async with client.stream(
        "the", **LONG, request_id="followed", traceparent=f"00-{'a' * 32}-{'b' * 16}-01"
    ) as stream:
        await anext(stream)
        proxy.cut()
        async for _ in stream:
            pass
    assert stream.answer.text == (await client.generate("the", **LONG)).text
    assert stream.answer.migration_count == 1
    logged = [
        (e["outcome"], e["trace_id"])
        for e in worker.events("request ended")
        if e["request_id"] == "followed"
    ]
    assert logged == [("cancelled", "a" * 32), ("length", "a" * 32)]


def test_serve_restarts_its_children_and_leaves_no_orphan(processes, tiny):
    hostile = dict.fromkeys(
        ("http_proxy", "https_proxy", "HTTPS_PROXY", "grpc_proxy"), "http://127.0.0.1:1"
    )
    hostile |= {
        "TOKENWAY_PORT": "tcp://127.0.0.1:1",
        "WORKER_PORT": "tcp://127.0.0.1:1",
        "no_proxy": "",
    }
    serve = processes.serve(tiny, "--replicas", 2, env=hostile)
    assert (
        tokenway("chat", "a", "--max-tokens", 3, "--target", serve.grpc, env=hostile).returncode
        == 0
    )
    workers = [psutil.Process(event["pid"]) for event in serve.events("worker started")]
    if psutil.LINUX and len(psutil.Process().cpu_affinity()) > 1:
        assert set(workers[0].cpu_affinity()).isdisjoint(workers[1].cpu_affinity())
    (router,) = set(psutil.Process(serve.pid).children()) - set(workers)
    with Client(serve.grpc) as client:
        expected = client.generate("the", **LONG)
        answer = disturbed(client, lambda: [each.kill() for each in (router, *workers)])
        assert answer.text == expected.text
        wait_for(lambda: ready_count(client) == 2)
    children = psutil.Process(serve.pid).children()
    assert len(children) == 3
    serve.signal(signal.SIGKILL)
    wait_for(
        lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children), 20
    )


def test_a_dead_engine_ends_its_process_and_ready_means_compiled(processes, tiny):
    script = textwrap.dedent("""
        import sys
        from numba.core import event
        from tokenway_tools.cli.main import main
        from tokenway_worker.native.runner.stepper import Stepper

        class Listener(event.Listener):
            def on_start(self, _): print("compiling", file=sys.stderr)
            def on_end(self, _): pass

        event.register("numba:compiler_lock", Listener())
        add = Stepper.add
        Stepper.add = lambda self, new: 1 / 0 if new.max_tokens == 13 else add(self, new)
        main()
    """)
    port = free_port()
    worker = processes.start(sys.executable, "-c", script, "worker", tiny, "--port", port)
    router = processes.router([f"127.0.0.1:{port}"], "--worker-wait", 0).wait_until_ready()
    with Client(router.grpc, resume_timeout=0) as client:
        client.generate(
            "the fox " * 30,
            max_tokens=5,
            prompt_logprobs=1,
            top_k=3,
            regex="a+",
            presence_penalty=1,
        )
        before, _, after = worker.output().partition("worker ready")
        assert "compiling" in before
        assert "compiling" not in after
        with pytest.raises(Exception, match="UNAVAILABLE"):
            client.generate("a", max_tokens=13)
    assert worker.popen.wait(30) == 1
    assert "ZeroDivisionError" in worker.output()


async def test_the_node_example_streams_and_resumes(smol, trained_model, fleet, tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node")
    installed = run(program("npm"), "install", "--no-audit", "--no-fund", cwd=folder)
    assert installed.returncode == 0, installed.stderr
    proxy = await fleet.enter_async_context(Proxy(smol.grpc))
    command = [program("node"), "stream.js", "Tell me a long story.", proxy.address, smol.grpc]
    node = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=subprocess.PIPE)
    beginning = await node.stdout.readexactly(20)
    proxy.close()
    output = (beginning + await node.stdout.read()).decode()
    async with AsyncClient(smol.grpc) as client:
        chat = [{"role": "user", "content": command[2]}]
        expected = await client.generate(chat, model=trained_model, seed=1, max_tokens=100)
    assert await node.wait() == 0
    assert output == expected.text + "\n"
    assert [event["outcome"] for event in smol.events("request ended")[-6:]].count("cancelled") == 2
