"""A process that ends an engine's processes when their worker ends, even by SIGKILL."""

import contextlib
import os
import select
import subprocess
import sys


def start_reaper() -> "subprocess.Popen[bytes]":
    """Start the process. It acts when its standard input closes, as at the worker's death."""
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _watch() -> None:
    import psutil  # vLLM and SGLang both depend on it.

    worker = psutil.Process(os.getppid())
    descendants: set[psutil.Process] = set()
    has_ended = False
    while not has_ended:
        readable, _, _ = select.select([sys.stdin], [], [], 0.25)
        has_ended = bool(readable)
        with contextlib.suppress(psutil.Error):
            descendants = {each for each in descendants if each.is_running()}
            descendants.update(worker.children(recursive=True))
    for process in descendants - {psutil.Process()}:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks first that the id has not been reused.


if __name__ == "__main__":
    _watch()
