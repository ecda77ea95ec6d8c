"""The objects that run the routers."""

from collections.abc import Sequence

from tokenway_tools.kubernetes import objects
from tokenway_tools.kubernetes.objects import Manifest, Target
from tokenway_tools.kubernetes.workloads import Port, Workload
from tokenway_tools.supervisor.plan import ModelPlan, router_config


def router_objects(target: Target, plans: Sequence[ModelPlan]) -> list[Manifest]:
    hosts = [f"{target.worker_name(plan.name)}.{target.namespace}.svc" for plan in plans]
    container = {
        "image": target.router_image,
        "command": ["tokenway", "router"],
        "args": [
            f"--config={objects.CONFIG_FOLDER}/models.json",
            f"--grpc-port={objects.GRPC_PORT}",
            f"--http-port={objects.HTTP_PORT}",
            "--max-connection-age=300",  # So that gRPC clients spread over new routers.
            *(f"--worker={host}:{objects.WORKER_PORT}" for host in hosts),
            *target.router_flags,
        ],
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(objects.ENDPOINT_SECONDS)]}}},
    }
    workload = Workload(
        target,
        name=target.router_name,
        component="router",
        container=container,
        grpc=Port("grpc", objects.GRPC_PORT, "grpc"),
        http=Port("http", objects.HTTP_PORT, "http"),
        files={"models.json": router_config(plans)},
        replicas=target.routers,
    )
    return workload.manifests()
