"""Keeping Python's garbage collector out of the way of streams."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def calm_garbage_collector() -> None:
    """Keep the objects of a large step from setting off collections, which stall every stream.

    By default 700 new objects start one, and then the step's own objects age until all is searched.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def release_frames(error: BaseException) -> None:
    """Let go of the frames that a handled exception has passed through.

    They hold its request, often in a cycle, and the collector counts objects and not bytes.
    """
    error.__traceback__ = None
    error.__context__ = None
    error.__cause__ = None
