"""Running the programs of an earlier revision in this checkout's environment."""

import os
import subprocess
from pathlib import Path

_PACKAGES = ("sdk", "common", "router", "worker", "tools")


def unpack_revision(revision: str, tree: Path) -> dict[str, str]:
    """Write its files into `tree`, and return the variables that make a process import those."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in _PACKAGES)}
