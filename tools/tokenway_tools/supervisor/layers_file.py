"""Handing engine options to a child process, whose errors then name the user's own files."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from tokenway_common.config.engine.sidecar import Layer, Setting


def write_layers(layers: Sequence[Layer], path: Path) -> str:
    """Writes the file, and returns the flag that names it to the child."""
    content = [[dataclasses.asdict(setting) for setting in layer] for layer in layers]
    path.write_text(json.dumps(content))
    return f"--layers={path}"


def read_layers(path: Path) -> list[Layer]:
    return [[Setting(**each) for each in layer] for layer in json.loads(path.read_text())]
