"""`tokenway status`"""

import argparse
import json
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from tokenway import Client
from tokenway.v1 import fleet_pb2
from tokenway_tools.cli import flags
from tokenway_tools.tables import print_table


def run(args: argparse.Namespace) -> None:
    with Client(args.target, api_key=flags.api_key(args), tls=flags.client_tls(args)) as client:
        models, workers = client.list_models(), client.list_workers()
    if args.json:
        lists = {"models": [_plain(m) for m in models], "workers": [_plain(w) for w in workers]}
        print(json.dumps(lists, indent=2))
        return
    print_table(
        ("Model", "Context", "Ready workers", "Ongoing requests"),
        [(m.name, m.max_model_len or "", m.ready_workers, m.ongoing_requests) for m in models],
    )
    print_table(
        ("Worker", "State", "Model", "Running", "Waiting", "KV in use", "Cached", "Fingerprint"),
        [_row(worker) for worker in workers],
    )
    for worker in workers:
        if worker.last_error:
            print(f"{worker.address}: {worker.last_error!r}")


def _plain(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _row(worker: fleet_pb2.Worker) -> tuple[object, ...]:
    state = fleet_pb2.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower()
    if not worker.models:
        return worker.address, state
    load, total = worker.load, worker.load.total_blocks
    shares = (f"{n / total:.0%}" if total else "" for n in (load.used_blocks, worker.cached_blocks))
    counts = (load.running, load.waiting, *shares)
    return worker.address, state, worker.models[0], *counts, worker.fingerprint
