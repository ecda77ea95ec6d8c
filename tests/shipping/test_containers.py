import json
import re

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


def test_every_profile_resolves_and_publishes_only_on_loopback():
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml", "--profile", "*"]
    services = compose(*files, env={"HF_TOKEN": "secret"})
    stages = re.findall(r" AS (\S+)", (ROOT / "Dockerfile").read_text())
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", [])
    } == {"127.0.0.1"}
    assert (
        {s["build"]["target"] for s in services.values() if "build" in s}
        == {"router", "worker-cuda"}
        < set(stages)
    )
    workers = [services["worker"], services["worker-1"]]
    assert [
        w["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for w in workers
    ] == [["0"], ["1"]]
    assert [worker["environment"] for worker in workers] == [{"HF_TOKEN": "secret"}] * 2


def test_the_commands_and_health_checks_of_compose_give_an_answer(processes, tiny):
    services, network = compose(env={"TOKENWAY_MODEL": str(tiny)}), LocalNetwork()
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
