"""The parts that all rendered Kubernetes objects share."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Manifest = dict[str, Any]

GRPC_PORT = 50051
HTTP_PORT = 8000
WORKER_PORT = 50061
METRICS_PORT = 9090
DRAIN_SECONDS = 30
ENDPOINT_SECONDS = 5
"""How long a deleted router goes on serving, until no node routes to it."""
PROXY_DRAIN_SECONDS = ENDPOINT_SECONDS + DRAIN_SECONDS + 10
GRACE_SECONDS = PROXY_DRAIN_SECONDS + 15
CONFIG_FOLDER = "/etc/tokenway"


@dataclass(frozen=True)
class Target:
    """Where and how the objects are to run, as the flags of `render` say."""

    name: str
    namespace: str
    image: str
    router_image: str
    routers: int
    router_flags: Sequence[str]
    istio: bool
    surge: bool
    """Whether the cluster has room for a new worker beside the old ones."""
    prometheus: str

    @property
    def router_name(self) -> str:
        return f"{self.name}-router"

    def worker_name(self, model: str) -> str:
        """A DNS label. The digest keeps names apart that would make the same label."""
        label = re.sub("[^a-z0-9]+", "-", model.lower().rpartition("/")[2])[:30].strip("-")
        if label != model or label == "router":
            label = f"{label}-{digest(model)[:6]}".strip("-")
        return f"{self.name}-{label}"

    def labels(self, component: str | None = None, app: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "tokenway", "app.kubernetes.io/instance": self.name}
        if component:
            labels["app.kubernetes.io/component"] = component
        if app:
            labels["app"] = app
        return labels

    def manifest(self, api_version: str, kind: str, name: str, **body: object) -> Manifest:
        metadata = {"name": name, "namespace": self.namespace, "labels": self.labels()}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def literal(text: str) -> str:
    """Escapes an argument or a variable, in which Kubernetes would expand `$(NAME)`."""
    return text.replace("$", "$$")
