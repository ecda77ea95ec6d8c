"""Logging to standard error: readable on a terminal, JSON otherwise."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from tokenway.errors import printable

LEVELS = ("debug", "info", "warning", "error")


def configure_logging(service: str, level: str = "info") -> None:
    def label(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        event["service"] = service
        return {k: printable(v) if isinstance(v, str) else v for k, v in event.items()}

    on_terminal = sys.stderr.isatty()
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=True),
        structlog.processors.format_exc_info,
        label,
        # Quoting the values keeps a client's control characters off the terminal.
        structlog.dev.ConsoleRenderer(repr_native_str=True, sort_keys=False)
        if on_terminal
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    libraries = logging.StreamHandler(sys.stderr)
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=processors[-1], foreign_pre_chain=processors[:-1]
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
