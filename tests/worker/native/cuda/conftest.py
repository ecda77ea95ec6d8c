import importlib.util

# Triton has no wheels for macOS and Windows.
if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]
