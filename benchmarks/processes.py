"""Real `tokenway` processes on loopback, for benchmarks and tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tokenway.probe import is_serving

Found = TypeVar("Found")
TOKENWAY = (sys.executable, "-m", "tokenway_tools")
_given_ports: set[int] = set()


def free_port() -> int:
    """A port below the ephemeral range, so that no outgoing connection takes it in a restart."""
    first = 10_000 + os.getpid() % 100 * 200
    for port in range(first, 32_000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            if port not in _given_ports:
                probe.bind(("127.0.0.1", port))
                _given_ports.add(port)
                return port
    raise OSError("no port is free")


def wait_for(condition: Callable[[], Found | None], seconds: float = 120) -> Found:
    """Calls `condition` until it gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing after {seconds} seconds")
        time.sleep(0.02)
    return found


class Process:
    """One process, whose output goes to a file."""

    grpc = ""
    http = ""

    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, str]) -> None:
        self.command = [str(part) for part in command]
        self.log = log
        self._env = env
        self.start()

    def start(self) -> None:
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **self._env},
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self.popen.pid

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def events(self, name: str) -> list[dict[str, Any]]:
        """The lines of its log that are this event."""
        lines = (line for line in self.output().splitlines() if f'"event": "{name}"' in line)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def wait_for(self, condition: Callable[[], Found | None], seconds: float = 120) -> Found:
        def while_alive() -> Found | None:
            if self.popen.poll() is not None:
                raise RuntimeError(f"{self.command} has exited:\n{self.output()[-4000:]}")
            return condition()

        return wait_for(while_alive, seconds)

    def wait_until_ready(self) -> "Process":
        self.wait_for(lambda: is_serving(self.grpc))
        return self

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Processes(contextlib.ExitStack):
    """Kills what it has started when its `with` block ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._count = 0

    def start(self, *command: object, env: Mapping[str, str] | None = None) -> Process:
        self._count += 1
        process = Process(command, self._folder / f"{self._count}.log", env or {})
        self.callback(process.kill)
        return process

    def worker(
        self, model: object, *flags: object, env: Mapping[str, str] | None = None
    ) -> Process:
        port = free_port()
        process = self.start(*TOKENWAY, "worker", model, "--port", port, *flags, env=env)
        process.grpc = f"127.0.0.1:{port}"
        return process

    def router(
        self, workers: Sequence[str], *flags: object, env: Mapping[str, str] | None = None
    ) -> Process:
        return self._front("router", "--worker", *workers, *flags, env=env)

    def serve(
        self, source: object, *flags: object, env: Mapping[str, str] | None = None
    ) -> Process:
        process = self._front("serve", source, *flags, env=env)
        self.callback(_stop_gently, process)
        process.wait_for(lambda: process.events("serving"), seconds=600)
        return process

    def _front(self, *arguments: object, env: Mapping[str, str] | None) -> Process:
        grpc = free_port()
        http = free_port()
        process = self.start(
            *TOKENWAY, *arguments, "--grpc-port", grpc, "--http-port", http, env=env
        )
        process.grpc = f"127.0.0.1:{grpc}"
        process.http = f"http://127.0.0.1:{http}"
        return process


def _stop_gently(process: Process) -> None:
    """Gives `serve` the time to remove its folder."""
    process.signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.popen.wait(10)
