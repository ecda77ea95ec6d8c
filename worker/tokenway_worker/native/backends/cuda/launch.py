"""Where this process launches its kernels."""

import functools
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenway_worker.native.backends.cuda.cards.interface import Card


def is_interpreted() -> bool:
    """Triton's interpreter runs the kernels on the CPU, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def current_card() -> "Card":
    # Imported late, so that a machine without Triton can still ask `is_interpreted`.
    if is_interpreted():
        from tokenway_worker.native.backends.cuda.cards.interpreter import Interpreter

        return Interpreter()
    from tokenway_worker.native.backends.cuda.cards.gpu import Gpu

    return Gpu()
