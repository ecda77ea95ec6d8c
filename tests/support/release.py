"""The code of the last release, taken from the repository's history."""

import os
import subprocess

import pytest

from tests.support.programs import ROOT

COMMIT = "dbe327b"
FIXTURES = ROOT / "tests/release/fixtures"
"""What that release offered and wrote. These files are never written again."""

_SOURCE_FOLDERS = ("sdk", "router", "worker", "tools")


def unpack(folder):
    """Returns the environment in which Python imports the release instead of this checkout."""
    archive = subprocess.run(
        ["git", "archive", COMMIT, *_SOURCE_FOLDERS], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"the history of this checkout lacks {COMMIT}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in _SOURCE_FOLDERS)}
