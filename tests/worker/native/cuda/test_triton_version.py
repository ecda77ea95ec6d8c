import pytest
import triton

from tokenway.errors import ConfigError
from tokenway_worker.native.backends.cuda.launch import require_recent_triton


def test_an_old_triton_is_refused_with_the_way_out(monkeypatch):
    for version in ("3.6.0", "3.10.0+git1234", "4.0.0"):
        monkeypatch.setattr(triton, "__version__", version)
        require_recent_triton()
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(ConfigError, match=r"this is 3\.5\.1; install torch 2\.10 or later"):
        require_recent_triton()
