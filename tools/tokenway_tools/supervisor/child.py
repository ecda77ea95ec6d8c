"""One supervised process."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Self

from tokenway.errors import ConfigError, printable

FAILURE_FILE_VARIABLE = "TOKENWAY_FAILURE_FILE"
"""Names the file in which a child leaves the error that ends it."""


class Child:
    """A router or a worker. It leads its own session, so Ctrl-C reaches only the supervisor."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        cores: Sequence[int] = (),
        read_output: bool = False,
    ) -> Self:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                "--supervised",
                env={**os.environ, **(env or {})},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE if read_output else sys.__stderr__,
                start_new_session=True,
                limit=2**22,
            )
        except OSError as error:
            raise ConfigError(f"cannot run {printable(command[0])}: {error.strerror}") from None
        if cores and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(process.pid, cores)
        return cls(process)

    @property
    def status(self) -> int | None:
        """Its exit status, or None while it runs."""
        return self.process.returncode

    def write(self, message: bytes) -> None:
        """Queues bytes for its standard input, if it still has one."""
        if self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(message)

    def kill(self) -> None:
        """Ends the process and whatever it has started, even after its own death."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    async def stop(self, timeout: float) -> None:
        """Sends SIGTERM, and SIGKILL after `timeout` seconds."""
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), timeout)
        finally:
            self.kill()
        await self.process.wait()
