import asyncio
import json
import signal
import sys

import psutil
import pytest

from benchmarks.processes import free_port, wait_for
from tests.support.programs import ROOT
from tokenway import AsyncClient, Client, ConfigError
from tokenway_tools import Autoscaling, ModelConfig, Resources
from tokenway_tools.supervisor.autoscaler import Autoscaler, wanted_replicas
from tokenway_tools.supervisor.hardware import Hardware
from tokenway_tools.supervisor.plan import ModelPlan


@pytest.mark.parametrize(
    ("replicas", "ongoing", "wanted"),
    [(2, 120, 4), (2, 48, 2), (2, 24, 1), (2, 25, 2), (8, 0, 4), (8, 999, 10), (1, 0, 1)],
)
def test_the_formula(replicas, ongoing, wanted):
    settings = Autoscaling(
        max_replicas=10, target_ongoing_requests=24, upscaling_factor=0.5, downscaling_factor=0.5
    )
    assert wanted_replicas(settings, replicas, ongoing) == wanted


def test_a_direction_must_hold_for_the_whole_delay_but_zero_is_left_at_once():
    timing = {
        "metrics_interval_s": 1,
        "look_back_period_s": 0.5,
        "upscale_delay_s": 2,
        "downscale_delay_s": 3,
    }
    scaler, replicas, history = (
        Autoscaler(Autoscaling(min_replicas=0, max_replicas=3, **timing)),
        0,
        [],
    )
    for now, ongoing in enumerate([0, 1, 6, 6, 2, 6, 6, 6, 0, 0, 0, 0]):
        history.append(replicas := scaler.decide(now, replicas, ongoing))
    assert history == [0, 1, 1, 1, 1, 1, 1, 3, 3, 3, 3, 0]


def test_replicas_get_their_own_gpus_and_cores():
    plan = ModelPlan(ModelConfig(model="m", resources=Resources(gpus=2, cpus=3), replicas=2), [])
    hardware = Hardware([plan], list("01234"), list(range(8)), 8)
    first, second = hardware.take(plan), hardware.take(plan)
    assert (first.gpus, first.cores, second.gpus, second.cores) == (
        ["0", "1"],
        [0, 1, 2],
        ["2", "3"],
        [3, 4, 5],
    )
    with pytest.raises(ConfigError, match="1 of 5 are free"):
        hardware.take(plan)
    on_cpu = ModelPlan(plan.config.model_copy(update={"engine_args": {"device": "cpu"}}), [])
    assert "2 of 8 are free" in hardware.shortfall([(on_cpu, 1)])
    hardware.give_back(first)
    assert hardware.take(on_cpu).gpus == []


async def test_the_ray_sample_grows_and_shrinks_without_losing_a_request(processes):
    serve = await asyncio.to_thread(processes.serve, ROOT / "examples/ray-serve-inline.yaml")
    chat, texts, users = [{"role": "user", "content": "What is the capital of France?"}], [], 12

    async def keep_asking(number):
        while number < users:
            texts.append(
                (await client.generate(chat, model="smol-chat", temperature=0, max_tokens=12)).text
            )

    async def until_ready(count):
        async with asyncio.timeout(120):
            while (await client.list_models())[0].ready_workers != count:
                await asyncio.sleep(0.2)

    async with AsyncClient(serve.grpc) as client:
        tasks = [asyncio.create_task(keep_asking(number)) for number in range(users)]
        await until_ready(2)
        users = 1
        await until_ready(1)
        users = 0
        await asyncio.gather(*tasks)
    assert (len(set(texts)), "Paris" in texts[0]) == (1, True)
    assert [event["replicas"] for event in serve.events("scaling")] == [2, 1]


def test_one_file_serves_two_real_models_and_one_starts_from_zero(processes):
    serve = processes.serve(ROOT / "examples/two-models.yaml")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with Client(serve.grpc) as client:
        assert {model.name: model.ready_workers for model in client.list_models()} == {
            "small": 1,
            "large": 0,
        }
        answers = [
            client.generate(chat, model=name, temperature=0, max_tokens=12)
            for name in ("small", "large")
        ]
    assert ["Paris" in answer.text for answer in answers] == [True, True]
    assert answers[0].fingerprint != answers[1].fingerprint


def test_from_python_a_model_goes_back_to_zero(processes, tiny):
    scaling = {
        "min_replicas": 0,
        "metrics_interval_s": 0.1,
        "look_back_period_s": 0.2,
        "downscale_delay_s": 0.2,
    }
    model = f"ModelConfig(model={json.dumps(str(tiny))}, autoscaling=Autoscaling(**{scaling}))"
    port = free_port()
    script = f"from tokenway_tools import *; serve([{model}], grpc_port={port}, http_port=0)"
    serve = processes.start(sys.executable, "-c", script)
    serve.wait_for(lambda: serve.events("serving"))
    assert len(psutil.Process(serve.pid).children()) == 1
    with Client(f"127.0.0.1:{port}") as client:
        assert client.generate("a", max_tokens=1).finish_reason
    wait_for(lambda: len(psutil.Process(serve.pid).children()) == 1)
    serve.signal(signal.SIGTERM)
    assert serve.popen.wait(30) == 0
