"""Deployments, and the objects that go with each."""

import json
from collections.abc import Sequence

from tokenway.errors import ConfigError
from tokenway_common.config.engine.sidecar import option_name
from tokenway_tools.kubernetes import objects
from tokenway_tools.kubernetes.objects import Manifest, Target, literal
from tokenway_tools.supervisor.plan import ModelPlan, router_config

# From Ray's names to the values of the label that NVIDIA's GPU feature discovery sets.
_GPU_PRODUCTS = {
    "T4": ["Tesla-T4"],
    "A10": ["NVIDIA-A10", "NVIDIA-A10G"],
    **{name: [f"NVIDIA-{name}"] for name in ("A10G", "L4", "L40S", "H200", "B200")},
    "A100-40G": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"],
    "A100-80G": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"],
    "H100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
}
_GPU_PRODUCTS["A100"] = _GPU_PRODUCTS["A100-40G"] + _GPU_PRODUCTS["A100-80G"]
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def router_objects(target: Target, plans: Sequence[ModelPlan]) -> list[Manifest]:
    name, ports = target.router_name, {"grpc": objects.GRPC_PORT, "http": objects.HTTP_PORT}
    hosts = (f"{target.worker_name(plan.name)}.{target.namespace}.svc" for plan in plans)
    container = {
        "image": target.router_image,
        "command": ["tokenway", "router"],
        "args": [
            f"--config={objects.CONFIG_FOLDER}/models.json",
            f"--grpc-port={objects.GRPC_PORT}",
            f"--http-port={objects.HTTP_PORT}",
            "--max-connection-age=300",  # So that gRPC clients spread over new routers.
            *(f"--worker={host}:{objects.WORKER_PORT}" for host in hosts),
        ],
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(objects.ENDPOINT_SECONDS)]}}},
    }
    files = {"models.json": router_config(plans)}
    return _workload(target, name, "router", container, ports, files, {}, target.routers)


def worker_objects(target: Target, plan: ModelPlan) -> list[Manifest]:
    config, name = plan.config, target.worker_name(plan.name)
    if "hf_token" in map(option_name, config.engine_args):
        raise ConfigError(
            f"{plan.name}: hf_token would land in a ConfigMap; use the Secret instead"
        )
    resources: Manifest = {"requests": {"cpu": f"{round(1000 * (config.resources.cpus or 1))}m"}}
    pod: Manifest = {}
    if gpus := plan.gpus(
        machine_has_some=plan.device == "cuda" or bool(config.resources.accelerator)
    ):
        resources["limits"] = {"nvidia.com/gpu": gpus}
        pod["tolerations"] = [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        ]
        pod |= _node_affinity(config.resources.accelerator)
    elif config.resources.cpus:
        # A worker sizes its threads by the limit; without one it would take every core of the node.
        resources["limits"] = dict(resources["requests"])
    secret = {"name": f"{target.name}-huggingface", "key": "token", "optional": True}
    container = {
        "image": target.image,
        "command": [config.python, "-m", "tokenway_tools", "worker"]
        if config.python
        else ["tokenway", "worker"],
        "args": [
            literal(config.model),
            f"--engine={config.engine}",
            f"--extra-engine-args={objects.CONFIG_FOLDER}/engine-args.json",
            f"--port={objects.WORKER_PORT}",
            f"--metrics-port={objects.METRICS_PORT}",
        ],
        "env": [
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret}},
            *(
                {"name": k, "value": literal(v)}
                for k, v in config.env.items()
                if k not in TOKEN_VARIABLES
            ),
        ],
        "resources": resources,
    }
    ports = {"grpc": objects.WORKER_PORT, "http-metrics": objects.METRICS_PORT}
    files = {"engine-args.json": json.dumps(config.engine_args, indent=2)}
    scaling = config.scaling
    # An autoscaled Deployment that named a count would be reset to it by each `kubectl apply`.
    is_fixed = scaling.min_replicas == scaling.max_replicas
    return _workload(
        target, name, "worker", container, ports, files, pod, scaling.initial if is_fixed else None
    )


def _node_affinity(accelerator: str | None) -> Manifest:
    if not accelerator:
        return {}
    products = _GPU_PRODUCTS.get(accelerator.upper().replace("_", "-"), [accelerator])
    term = {
        "matchExpressions": [
            {"key": "nvidia.com/gpu.product", "operator": "In", "values": products}
        ]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


def _workload(
    target: Target,
    name: str,
    component: str,
    container: Manifest,
    ports: dict[str, int],
    files: dict[str, str],
    pod: Manifest,
    replicas: int | None,
) -> list[Manifest]:
    labels = target.labels(component, name)
    annotations = {
        "tokenway/config-digest": objects.digest(json.dumps(files)),  # A change restarts the pods.
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(ports.get("http") or ports["http-metrics"]),
    }
    pod_labels = dict(labels)
    if target.istio:
        pod_labels["sidecar.istio.io/inject"] = "true"
        proxy = {
            "holdApplicationUntilProxyStarts": True,
            "terminationDrainDuration": f"{objects.PROXY_DRAIN_SECONDS}s",
        }
        annotations["proxy.istio.io/config"] = json.dumps(proxy)
    template = {
        "metadata": {"labels": pod_labels, "annotations": annotations},
        "spec": _pod(name, {"name": component, **container}, ports) | pod,
    }
    count = {} if replicas is None else {"replicas": replicas}
    service = {
        **({"clusterIP": "None"} if component == "worker" else {}),
        "selector": labels,
        "ports": [
            {"name": key, "port": port, "targetPort": key, "appProtocol": key.partition("-")[0]}
            for key, port in ports.items()
        ],
    }
    selector = {"selector": {"matchLabels": labels}}
    return [
        target.manifest("v1", "ConfigMap", name, data=files),
        target.manifest(
            "apps/v1", "Deployment", name, spec={**count, **selector, "template": template}
        ),
        target.manifest("v1", "Service", name, spec=service),
        target.manifest(
            "policy/v1", "PodDisruptionBudget", name, spec={"maxUnavailable": 1, **selector}
        ),
    ]


def _pod(name: str, container: Manifest, ports: dict[str, int]) -> Manifest:
    def probe(service: str, period: int, failures: int) -> Manifest:
        timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
        return {"grpc": {"port": ports["grpc"], "service": service}, **timing}

    mounts = {"config": objects.CONFIG_FOLDER, "cache": "/cache", "shm": "/dev/shm"}
    container |= {
        "args": [*container["args"], "--host=0.0.0.0", f"--drain-timeout={objects.DRAIN_SECONDS}"],
        "ports": [{"name": key, "containerPort": port} for key, port in ports.items()],
        "startupProbe": probe("readiness", 2, 1800),  # An hour, for a large download.
        "readinessProbe": probe("readiness", 2, 2),
        "livenessProbe": probe("liveness", 10, 3),
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in mounts.items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "terminationGracePeriodSeconds": objects.GRACE_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [
            {"name": "config", "configMap": {"name": name}},
            {"name": "cache", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
