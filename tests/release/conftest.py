import pytest

from tests.support import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which a process runs the release's code."""
    return release.unpack(tmp_path_factory.mktemp("release"))
