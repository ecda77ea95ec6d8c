"""The Dockerfile and the compose files, as far as they can be checked without Docker."""

import json
import re
import tomllib

import pytest

from tests.support.containers import LocalNetwork
from tests.support.programs import ROOT, program, run
from tokenway import Client


def compose(*arguments, env=None):
    done = run(
        program("docker-compose"), *arguments, "config", "--format", "json", cwd=ROOT, env=env
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_hadolint_accepts_the_dockerfile():
    done = run(program("hadolint"), ROOT / "Dockerfile")
    assert done.returncode == 0, done.stdout


def test_the_build_context_holds_every_package_of_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    included = (ROOT / ".dockerignore").read_text().split()
    for package in packages:
        assert f"!{package.split('/')[0]}" in included


@pytest.fixture(scope="module")
def gpu_services():
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml", "--profile", "*"]
    return compose(*files, env={"HF_TOKEN": "secret"})


def test_every_profile_publishes_only_on_loopback(gpu_services):
    ports = [port for service in gpu_services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_every_build_target_is_a_stage_of_the_dockerfile(gpu_services):
    stages = re.findall(r" AS (\S+)", (ROOT / "Dockerfile").read_text())
    targets = {each["build"]["target"] for each in gpu_services.values() if "build" in each}
    assert targets == {"router", "worker-cuda"}
    assert targets < set(stages)


@pytest.mark.parametrize(("name", "card"), [("worker", "0"), ("worker-1", "1")])
def test_a_gpu_worker_has_its_own_card_and_image_and_never_falls_back_to_the_cpu(
    gpu_services, name, card
):
    worker = gpu_services[name]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == [card]
    assert worker["environment"] == {"HF_TOKEN": "secret"}
    # Under the name that compose derives, the image of an earlier CPU run would be reused.
    assert worker["image"] == "tokenway-worker-cuda"
    assert worker["command"] == [*compose()["worker"]["command"], "--device=cuda"]


@pytest.mark.slow
def test_the_commands_and_health_checks_of_compose_give_an_answer(processes, tiny):
    services = compose(env={"TOKENWAY_MODEL": str(tiny)})
    network = LocalNetwork()
    assert 'ENTRYPOINT ["tokenway"]' in (ROOT / "Dockerfile").read_text()
    ports = {"router": ["--grpc-port=50051", "--http-port=8000"], "worker": ["--port=50061"]}
    checks = {
        name: network.command(s["healthcheck"]["test"][1:], {}) for name, s in services.items()
    }
    assert run(*checks["router"]).returncode == 1
    for name in ("worker", "router"):
        mounts = {
            v["target"]: v["source"]
            for v in services[name].get("volumes", [])
            if v["type"] == "bind"
        }
        process = processes.start(
            *network.command(["tokenway", *services[name]["command"], *ports[name]], mounts)
        )
        process.wait_for(lambda name=name: run(*checks[name]).returncode == 0)
    with Client(network.address(50051)) as client:
        assert client.generate("a", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
