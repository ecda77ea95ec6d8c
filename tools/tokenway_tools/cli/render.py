"""`tokenway render kubernetes` writes a deployment file as manifests."""

import argparse
import os
import re
import sys
from collections.abc import Iterator

from tokenway.errors import ConfigError
from tokenway_common.config.engine.sidecar import resolve_options
from tokenway_common.config.loading import LoadedDeployment, load_deployment
from tokenway_tools.cli import flags
from tokenway_tools.cli.planning import plan_models
from tokenway_tools.kubernetes import policies, router, workers
from tokenway_tools.kubernetes.objects import Target
from tokenway_tools.kubernetes.writing import write_manifests
from tokenway_tools.supervisor.plan import ModelPlan


def run(args: argparse.Namespace) -> None:
    target = Target(
        name=_dns_label("--name", args.name, longest=24),
        namespace=_dns_label("--namespace", args.namespace, longest=63),
        image=args.image,
        router_image=args.router_image or args.image,
        routers=args.routers,
        router_flags=flags.pass_on(args, [flags.ALLOWED_ORIGINS, flags.VLLM_METRICS]),
        istio=args.istio,
        surge=not args.no_surge,
        prometheus=args.prometheus,
    )
    loaded = load_deployment(args.source)
    # The folders that options name need only exist in the image, so they are not read.
    plans = plan_models(loaded, args, resolve_options)
    manifests = [*router.router_objects(target, plans), policies.network_policy(target)]
    for plan in plans:
        manifests += workers.worker_objects(target, plan)
        if not plan.config.scaling.is_fixed:
            manifests.append(policies.scaled_object(target, plan))
    if args.istio:
        manifests += policies.istio_objects(target, plans)
    for notice in (*loaded.notices, *_notices(loaded, plans)):
        print(f"note: {notice}", file=sys.stderr)
    write_manifests(manifests, sys.stdout)


def _dns_label(flag: str, value: str, longest: int) -> str:
    if not re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", value) or len(value) > longest:
        raise ConfigError(f"{flag} must be a DNS label of up to {longest} characters")
    return value


def _notices(loaded: LoadedDeployment, plans: list[ModelPlan]) -> Iterator[str]:
    """What the file asks for and a cluster does differently."""
    if loaded.http_options.model_fields_set:
        yield "http_options: in a cluster the router listens on all addresses, at port 8000"
    for plan in plans:
        scaling = plan.config.scaling
        if not scaling.is_fixed:
            if (scaling.upscaling_factor, scaling.downscaling_factor) != (1, 1):
                yield f"{plan.name}: KEDA has no smoothing factors, so it scales in full steps"
            if scaling.initial_replicas not in (None, max(1, scaling.min_replicas)):
                yield f"{plan.name}: KEDA has no initial_replicas"
        if plan.config.resources.accelerator and not plan.gpus(machine_has_some=True):
            yield f"{plan.name}: resources.accelerator has no effect without a GPU"
        for folder in filter(os.path.isdir, (plan.config.model, *plan.companion_folders)):
            yield f"{plan.name}: the folder {folder} must exist in the image"
        for name in plan.config.env.keys() & workers.TOKEN_VARIABLES:
            yield f"{plan.name}: {name} is left out; the token comes from the Secret"
