"""Logging to standard error: readable on a terminal, and JSON lines otherwise."""

import atexit
import datetime
import functools
import json
import logging
import os
import sys

import structlog
from structlog.typing import EventDict, WrappedLogger

from tokenway.errors import printable
from tokenway_common.service.library_logs import capture_library_logs, format_exception
from tokenway_common.service.log_writer import LogWriter

LEVELS = ("debug", "info", "warning", "error")
_LONGEST_VALUE = 16_384
_FLUSH_SECONDS = 2.0


def configure_logging(service: str, level: str = "info") -> None:
    """Send this process's log, and that of its libraries, to standard error."""
    renderer = _Renderer(service, shows_exception_messages=level == "debug")
    output = _Output(_writer())
    structlog.configure(
        processors=[renderer],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: output,
    )
    capture_library_logs()
    if level != "debug":
        # gRPC's own threads write past our buffer, and would do so for every failed handshake.
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def flush_logs() -> None:
    """Wait briefly for the last lines. A normal exit does this itself, but `os._exit` does not."""
    _writer().flush(_FLUSH_SECONDS)


def dropped_log_lines() -> int:
    """How many lines were lost because the log was closed, full or not read."""
    return _writer().dropped


@functools.cache
def _writer() -> LogWriter:
    def report_loss(count: int) -> None:
        structlog.get_logger().error("log lines dropped", count=count)

    atexit.register(flush_logs)
    # If the process was started without standard error, descriptor 2 is some other file.
    descriptor = sys.__stderr__.fileno() if sys.__stderr__ else -1
    return LogWriter(descriptor, report_loss)


class _Output:
    """What structlog hands finished lines to, by calling the method that is named for the level."""

    def __init__(self, writer: LogWriter) -> None:
        self.debug = self.info = self.warning = self.error = self.critical = writer.add


class _Renderer:
    """Turns an event into a line in one pass, since under overload every refusal is logged."""

    def __init__(self, service: str, shows_exception_messages: bool) -> None:
        self._service = service
        self._shows_exception_messages = shows_exception_messages
        self._encode_json = json.JSONEncoder(default=repr).encode
        self._console = None
        if os.isatty(2):
            # Quoting the values keeps a client's control characters off the terminal.
            self._console = structlog.dev.ConsoleRenderer(repr_native_str=True, sort_keys=False)

    def __call__(self, logger: WrappedLogger, level: str, event: EventDict) -> str:
        if error := _attached_exception(event):
            shows_messages = self._shows_exception_messages
            event["exception"] = format_exception(error, with_messages=shows_messages)
        for key, value in event.items():
            if isinstance(value, str) and (len(value) > _LONGEST_VALUE or not value.isascii()):
                event[key] = _shortened(printable(value))
        now = datetime.datetime.now(datetime.UTC)
        event["level"] = level
        event["timestamp"] = now.isoformat().replace("+00:00", "Z")
        event["service"] = self._service
        if self._console is None:
            return self._encode_json(event)
        event["timestamp"] = f"{now:%H:%M:%S}"
        return self._console(logger, level, event)


def _attached_exception(event: EventDict) -> BaseException | None:
    given = event.pop("exc_info", None)
    if isinstance(given, BaseException):
        return given
    return sys.exception() if given else None


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_VALUE:
        return text
    half = _LONGEST_VALUE // 2
    return f"{text[:half]}...{text[-half:]}"
