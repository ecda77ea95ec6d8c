"""`tokenway worker` with a scripted engine, which starts several times faster than a real one.

A deployment names `interpreter(folder)` as its `python`. The model's weights file holds JSON that
says how the engine behaves:

- `answer`: what it says to every request.
- `hold_at`: the position at which every answer stops until SIGUSR1.
- `wait_for`: a file that must exist before it goes on loading.
- `error`: it fails to load, with this message.
"""

import asyncio
import json
import shlex
import signal
import sys
from pathlib import Path

import structlog

from tests.support import checkpoints
from tests.support.engines import Scripted, ids_of
from tokenway import ConfigError

ROOT = Path(__file__).parents[3]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": checkpoints.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def interpreter(folder):
    """A program that stands in for `python`."""
    path = folder / "scripted-python"
    command = shlex.join([sys.executable, __file__])
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {command} "$@"\n')
    path.chmod(0o755)
    return path


def write_model(folder, **behaviour):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "model.safetensors").write_text(json.dumps(behaviour))
    return folder


def loader_for(model, resolved):
    async def load():
        behaviour = json.loads(Path(model, "model.safetensors").read_text())
        while not Path(behaviour.get("wait_for", model)).exists():
            await asyncio.sleep(0.02)
        if "error" in behaviour:
            raise ConfigError(behaviour["error"])
        engine = Scripted(
            ids_of(behaviour["answer"]),
            name=(resolved.options.served_model_name or [model])[0],
            pause=0.005,
            hold_at=behaviour.get("hold_at"),
            weights_digest=behaviour["answer"],
        )
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, engine.release)
        structlog.get_logger().info("scripted engine loaded", device=resolved.options.device)
        return engine

    return load


if __name__ == "__main__":
    from tokenway_tools.cli import main, worker

    worker.loader_for = loader_for
    main.main(sys.argv[3:])  # After `-m tokenway_tools`.
