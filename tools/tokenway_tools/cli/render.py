"""`tokenway render kubernetes`"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML

from tokenway.errors import ConfigError
from tokenway_common.config.loading import LoadedDeployment, load_deployment
from tokenway_common.link.chat_template import read_template_option
from tokenway_tools.cli.planning import plan_models
from tokenway_tools.kubernetes import policies, workloads
from tokenway_tools.kubernetes.objects import Target
from tokenway_tools.supervisor.plan import ModelPlan

_BOOLEANS = ("y", "n", "yes", "no", "on", "off")


def run(args: argparse.Namespace) -> None:
    for flag, longest in (("name", 24), ("namespace", 63)):
        value = getattr(args, flag)
        if not re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", value) or len(value) > longest:
            raise ConfigError(f"--{flag} must be a DNS label of up to {longest} characters")
    loaded = load_deployment(args.source)
    plans = plan_models(loaded, args)
    images = (args.image, args.router_image or args.image)
    target = Target(args.name, args.namespace, *images, args.routers, args.istio, args.prometheus)
    manifests = [*workloads.router_objects(target, plans), policies.network_policy(target)]
    for plan in plans:
        # A pod needs the template itself, not its path.
        if template := plan.config.engine_args.get("chat_template"):
            plan.config.engine_args["chat_template"] = read_template_option(template)
        manifests += workloads.worker_objects(target, plan)
        if plan.config.scaling.min_replicas < plan.config.scaling.max_replicas:
            manifests.append(policies.scaled_object(target, plan))
    if args.istio:
        manifests += policies.istio_objects(target, plans)
    for notice in (*loaded.notices, *_notices(loaded, plans)):
        print(f"note: {notice}", file=sys.stderr)
    yaml = YAML(typ="safe", pure=True)
    # Kubernetes reads YAML 1.1, where `on` and `no` are booleans unless they are quoted.
    yaml.representer.add_representer(str, _quoted_if_ambiguous)
    yaml.default_flow_style, yaml.width = False, 1000
    yaml.representer.sort_base_mapping_type_on_output = False
    unshared = json.loads(json.dumps(manifests))  # Or shared parts would become aliases.
    yaml.dump_all(unshared, sys.stdout)


def _quoted_if_ambiguous(representer: Any, text: str) -> Any:
    is_plain = re.fullmatch(r"[A-Za-z/-][\w./=:-]*", text) and text.lower() not in _BOOLEANS
    style = "|" if "\n" in text and text.isascii() else None if is_plain else '"'
    return representer.represent_scalar("tag:yaml.org,2002:str", text, style)


def _notices(loaded: LoadedDeployment, plans: list[ModelPlan]) -> Iterator[str]:
    if loaded.http_options.model_fields_set:
        yield "http_options: in a cluster the router listens on all addresses, at port 8000"
    for plan in plans:
        scaling = plan.config.scaling
        if scaling.min_replicas < scaling.max_replicas:
            if (scaling.upscaling_factor, scaling.downscaling_factor) != (1, 1):
                yield f"{plan.name}: KEDA has no smoothing factors, so it scales in full steps"
            if scaling.initial_replicas not in (None, max(1, scaling.min_replicas)):
                yield f"{plan.name}: KEDA has no initial_replicas"
        if os.path.isdir(plan.config.model):
            yield f"{plan.name}: the folder {plan.config.model} must exist in the image"
        for name in plan.config.env.keys() & workloads.TOKEN_VARIABLES:
            yield f"{plan.name}: {name} is left out; the token comes from the Secret"
