"""Running command-line programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.processes import TOKENWAY

ROOT = Path(__file__).parent.parent.parent


def program(name):
    """The path of an outside program. The test is skipped without it."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed")


def run(*command, env=None, **options):
    arguments = [part if isinstance(part, bytes) else str(part) for part in command]
    settings = {"capture_output": True, "text": True, "timeout": 280} | options
    return subprocess.run(arguments, env=os.environ | (env or {}), check=False, **settings)


def tokenway(*arguments, **options):
    return run(*TOKENWAY, *arguments, **options)


def in_process(capsys, *arguments):
    """The command's exit status, output and errors, without the cost of a new interpreter."""
    from tokenway_tools.cli.main import main

    with pytest.raises(SystemExit) as stopped:
        main([os.fsdecode(part) if isinstance(part, bytes) else str(part) for part in arguments])
    return stopped.value.code, *capsys.readouterr()
