"""The code of the last release, taken from the repository's history."""

import pytest

from benchmarks.earlier_revision import unpack_revision
from tests.support.programs import ROOT, run

COMMIT = "dbe327b"
FIXTURES = ROOT / "tests/release/fixtures"
"""What that release offered and wrote. These files are never written again."""


def unpack(folder):
    """Returns the environment in which Python imports the release instead of this checkout."""
    if run("git", "cat-file", "-e", COMMIT, cwd=ROOT).returncode:
        pytest.skip(f"the history of this checkout lacks {COMMIT}")
    return unpack_revision(COMMIT, folder)
