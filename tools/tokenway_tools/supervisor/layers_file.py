"""Handing engine options to a child process, whose errors then name the user's own files."""

import dataclasses
import json
from pathlib import Path

from tokenway_common.config.engine.sidecar import Layer, Setting


def write_layers(layers: list[Layer], path: Path) -> str:
    """Returns the child's flag."""
    path.write_text(json.dumps([[dataclasses.asdict(each) for each in layer] for layer in layers]))
    return f"--layers={path}"


def read_layers(path: Path) -> list[Layer]:
    return [[Setting(**each) for each in layer] for layer in json.loads(path.read_text())]
