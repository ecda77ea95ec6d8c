"""What routers and workers have in common: a Deployment, and the objects that go with it."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenway_tools.kubernetes import objects
from tokenway_tools.kubernetes.objects import Manifest, Target

_MOUNTS = {"config": objects.CONFIG_FOLDER, "cache": "/cache", "shm": "/dev/shm"}
_READY_SECONDS = 10
"""How long a new pod is ready before an old one goes, so that every router has found it."""


class Port(NamedTuple):
    name: str
    number: int
    protocol: str


@dataclass(frozen=True)
class Workload:
    """Pods that run one container, with its files in a ConfigMap."""

    target: Target
    name: str
    component: str
    container: Manifest
    grpc: Port
    http: Port
    files: dict[str, str]
    replicas: int | None
    """None leaves the count to an autoscaler."""
    placement: Manifest = field(default_factory=dict)
    is_headless: bool = False
    surge: bool = True
    """Whether a new pod starts before an old one stops."""

    def manifests(self) -> list[Manifest]:
        budget = {"maxUnavailable": 1, "selector": {"matchLabels": self._labels}}
        return [
            self.target.manifest("v1", "ConfigMap", self.name, data=self.files),
            self.target.manifest("apps/v1", "Deployment", self.name, spec=self._deployment()),
            self.target.manifest("v1", "Service", self.name, spec=self._service()),
            self.target.manifest("policy/v1", "PodDisruptionBudget", self.name, spec=budget),
        ]

    @property
    def _labels(self) -> dict[str, str]:
        return self.target.labels(self.component, self.name)

    def _deployment(self) -> Manifest:
        if self.surge:
            pace = {"maxSurge": 1, "maxUnavailable": 0}
        else:
            pace = {"maxSurge": 0, "maxUnavailable": 1}
        spec = {
            "selector": {"matchLabels": self._labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
            "minReadySeconds": _READY_SECONDS,
            "template": {"metadata": self._pod_metadata(), "spec": self._pod()},
        }
        if self.replicas is None:
            return spec
        return {"replicas": self.replicas, **spec}

    def _service(self) -> Manifest:
        ports = [
            {
                "name": port.name,
                "port": port.number,
                "targetPort": port.name,
                "appProtocol": port.protocol,
            }
            for port in (self.grpc, self.http)
        ]
        spec: Manifest = {"selector": self._labels, "ports": ports}
        if self.is_headless:
            spec["clusterIP"] = "None"
        return spec

    def _pod_metadata(self) -> Manifest:
        labels = self._labels
        annotations = {
            # A changed ConfigMap restarts nothing by itself, but a changed template does.
            "tokenway/config-digest": objects.digest(json.dumps(self.files)),
            "prometheus.io/scrape": "true",
            "prometheus.io/port": str(self.http.number),
        }
        if self.target.istio:
            labels["sidecar.istio.io/inject"] = "true"
            proxy = {
                "holdApplicationUntilProxyStarts": True,
                "terminationDrainDuration": f"{objects.PROXY_DRAIN_SECONDS}s",
            }
            annotations["proxy.istio.io/config"] = json.dumps(proxy)
        return {"labels": labels, "annotations": annotations}

    def _pod(self) -> Manifest:
        return {
            "terminationGracePeriodSeconds": objects.GRACE_SECONDS,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [self._whole_container()],
            "volumes": [
                {"name": "config", "configMap": {"name": self.name}},
                {"name": "cache", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
            ],
            **self.placement,
        }

    def _whole_container(self) -> Manifest:
        common_args = ["--host=0.0.0.0", f"--drain-timeout={objects.DRAIN_SECONDS}"]
        ports = (self.grpc, self.http)
        return {
            "name": self.component,
            **self.container,
            "args": [*self.container["args"], *common_args],
            "ports": [{"name": port.name, "containerPort": port.number} for port in ports],
            # An hour, for a large download.
            "startupProbe": self._probe("readiness", period=2, failures=1800),
            "readinessProbe": self._probe("readiness", period=2, failures=2),
            "livenessProbe": self._probe("liveness", period=10, failures=3),
            # So that `kubectl describe` shows why a new pod could not load.
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in _MOUNTS.items()],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }

    def _probe(self, service: str, period: int, failures: int) -> Manifest:
        return {
            "grpc": {"port": self.grpc.number, "service": service},
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }
