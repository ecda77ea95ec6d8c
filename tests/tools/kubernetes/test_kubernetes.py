import json

import pytest
from ruamel.yaml import YAML

from tests.support.containers import LocalNetwork
from tests.support.programs import ROOT, in_process, program, run
from tokenway import Client
from tokenway.probe import is_serving

SAMPLE = (ROOT / "examples/ray-serve-inline.yaml").read_text()
ON_GPUS = (
    SAMPLE.replace("gpus_per_worker: 0", "gpus_per_worker: 1")
    + "          accelerator_type_a10: 0.01\n"
)

# The fields that we use, from the API references of KEDA 2 and Istio 1.
TLS = {
    "tls": {"mode": {"ISTIO_MUTUAL"}},
    "loadBalancer": {"simple": {"LEAST_REQUEST", "PASSTHROUGH"}},
}
WINDOW = {"stabilizationWindowSeconds": int}
DOCUMENTED = {
    "ScaledObject": {
        "scaleTargetRef": {"name": str},
        **dict.fromkeys(
            ("minReplicaCount", "maxReplicaCount", "pollingInterval", "cooldownPeriod"), int
        ),
        "advanced": {
            "horizontalPodAutoscalerConfig": {"behavior": {"scaleUp": WINDOW, "scaleDown": WINDOW}}
        },
        "triggers": [
            {
                "type": {"prometheus"},
                "metricType": {"AverageValue", "Value"},
                "metadata": {"serverAddress": str, "query": str, "threshold": str},
            }
        ],
    },
    "PeerAuthentication": {"selector": {"matchLabels": dict}, "mtls": {"mode": {"STRICT"}}},
    "DestinationRule": {"host": str, "trafficPolicy": TLS},
    "VirtualService": {
        "hosts": [str],
        "http": [
            {
                "match": [{"port": int}],
                "route": [{"destination": {"host": str, "port": {"number": int}}}],
                "retries": {"attempts": int, "retryOn": str},
            }
        ],
    },
}


def conforms(value, shape):
    if isinstance(shape, dict):
        return all(key in shape and conforms(each, shape[key]) for key, each in value.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(conforms(each, shape[0]) for each in value)
    return value in shape if isinstance(shape, set) else type(value) is shape


@pytest.fixture
def render(tmp_path, capsys):
    def rendered(text, *flags):
        (tmp_path / "in.yaml").write_text(text)
        status, output, errors = in_process(
            capsys, "render", "kubernetes", tmp_path / "in.yaml", "--image", "i:1", *flags
        )
        assert status == 0, errors
        (tmp_path / "out.yaml").write_text(output)
        yaml = YAML(typ="safe", pure=True)
        yaml.version = (1, 1)
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(output)}

    return rendered


def test_the_manifests_are_valid_and_follow_the_file(render, tmp_path):
    objects = render(ON_GPUS, "--istio")
    done = run(program("kubernetes-validate"), "--strict", tmp_path / "out.yaml")
    custom = [each for (kind, _), each in objects.items() if kind in DOCUMENTED]
    assert (done.returncode, done.stdout.count("passed for")) == (0, len(objects) - len(custom)), (
        done.stdout
    )
    assert [conforms(each["spec"], DOCUMENTED[each["kind"]]) for each in custom] == [True] * 5

    pod = objects["Deployment", "tokenway-smol-chat"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"] == {"requests": {"cpu": "1000m"}, "limits": {"nvidia.com/gpu": 1}}
    assert "NVIDIA-A10G" in json.dumps(pod["spec"]["affinity"])
    assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "tokenway-huggingface"
    proxy = json.loads(pod["metadata"]["annotations"]["proxy.istio.io/config"])
    drain = int(container["args"][-1].removeprefix("--drain-timeout="))
    assert (
        drain
        < int(proxy["terminationDrainDuration"][:-1])
        < pod["spec"]["terminationGracePeriodSeconds"]
    )
    service = objects["Service", "tokenway-smol-chat"]["spec"]
    assert (service["clusterIP"], [port["appProtocol"] for port in service["ports"]]) == (
        "None",
        ["grpc", "http"],
    )
    policy = objects["NetworkPolicy", "tokenway-workers"]["spec"]
    for selector in (service["selector"], policy["podSelector"]["matchLabels"]):
        assert selector.items() <= pod["metadata"]["labels"].items()
    scaler = objects["ScaledObject", "tokenway-smol-chat"]["spec"]
    assert (scaler["maxReplicaCount"], scaler["triggers"][0]["metadata"]["threshold"]) == (2, "4")


@pytest.mark.parametrize(("initial", "is_noted"), [("", False), (", initial_replicas: 2", True)])
def test_an_initial_count_is_noted_only_if_it_was_asked_for(tmp_path, capsys, initial, is_noted):
    path = tmp_path / "in.yaml"
    path.write_text(f"model: m\nautoscaling: {{min_replicas: 0, max_replicas: 3{initial}}}")
    status, _, notes = in_process(capsys, "render", "kubernetes", path, "--image", "i:1")
    assert (status, "initial_replicas" in notes) == (0, is_noted)


def test_users_text_stays_text(render):
    names = ['a"} or x{', "A/b", "a_b", "router", "🙂"]
    models = [
        {"model": "$(HF_TOKEN)", "name": n, "env": {"A": "no", "B": "1e3", "HF_TOKEN": "hidden"}}
        for n in names
    ]
    models[0]["autoscaling"] = {"max_replicas": 2}
    objects = render(json.dumps({"models": models}, ensure_ascii=False))
    deployments = [each for (kind, _), each in objects.items() if kind == "Deployment"]
    (container,) = deployments[-1]["spec"]["template"]["spec"]["containers"]
    assert (len(deployments), container["args"][0]) == (6, "$$(HF_TOKEN)")
    assert container["env"][1:] == [{"name": "A", "value": "no"}, {"name": "B", "value": "1e3"}]
    (scaler,) = [each for (kind, _), each in objects.items() if kind == "ScaledObject"]
    assert 'model="a\\"} or x{"}' in scaler["spec"]["triggers"][0]["metadata"]["query"]


def test_the_container_commands_with_their_config_maps_give_an_answer(render, processes, tmp_path):
    objects, network = render(SAMPLE), LocalNetwork()
    for name in ("tokenway-router", "tokenway-smol-chat"):
        (container,) = objects["Deployment", name]["spec"]["template"]["spec"]["containers"]
        (folder := tmp_path / name).mkdir()
        for file, content in objects["ConfigMap", name]["data"].items():
            (folder / file).write_text(content)
        mounts = {container["volumeMounts"][0]["mountPath"]: folder}
        process = processes.start(
            *network.command(container["command"] + container["args"], mounts)
        )
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            probe = container[kind]["grpc"]
            process.wait_for(
                lambda probe=probe: is_serving(network.address(probe["port"]), probe["service"])
            )
    with Client(network.address(50051)) as client:
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        assert client.detokenize(client.tokenize(chat)).startswith("<|im_start|>user\n")
        assert (
            "Paris" in client.generate(chat, model="smol-chat", temperature=0, max_tokens=12).text
        )
