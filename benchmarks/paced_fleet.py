"""A real router in front of workers that run no model."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import Process, Processes, free_port
from tokenway.v1 import inference_pb2 as pb


class PacedFleet(NamedTuple):
    router: Process
    workers: Process
    """One process holds them all. Its address is the first one's."""


@contextlib.contextmanager
def paced_fleet(
    step_seconds: float, workers: int = 1, router_env: Mapping[str, str] | None = None
) -> Iterator[PacedFleet]:
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        ports = [free_port() for _ in range(workers)]
        paced = processes.start(
            sys.executable, "-m", "benchmarks.paced_worker", step_seconds, *ports
        )
        paced.grpc = f"127.0.0.1:{ports[0]}"
        router = processes.router([f"127.0.0.1:{port}" for port in ports], env=router_env)
        paced.wait_for(lambda: len(router.events("worker joined")) == workers)
        yield PacedFleet(router, paced)


def request(number: int, prompt: int, output: int) -> pb.GenerateRequest:
    ids = pb.TokenIds(ids=[1000 + number, *range(1001, 1000 + prompt)])
    return pb.GenerateRequest(
        request_id=str(number), token_ids=ids, stopping=pb.Stopping(max_tokens=output)
    )
