"""Bringing what libraries log into our own log, without the prompts and keys that they quote."""

import logging
import re
import traceback

import structlog

# These see neither a request's text nor its headers, so their lines are kept whole.
_TRUSTED = frozenset(
    {"huggingface_hub", "numba", "opentelemetry", "py", "sglang", "torch", "urllib3", "vllm"}
)
# Where a message that was formatted in advance, as asyncio's are, starts to show a value.
_VALUE_STARTS = re.compile(r"""[\n(<]|(?<!\w)b?['"]""")


class LibraryHandler(logging.Handler):
    """Passes the records of the `logging` module on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        is_trusted = record.name.partition(".")[0] in _TRUSTED
        fields = {"logger": record.name}
        if record.exc_info and (error := record.exc_info[1]):
            fields["exception"] = format_exception(error, with_messages=is_trusted)
        # structlog knows only the standard levels.
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(level, _message(record, is_trusted), **fields)


def capture_library_logs(*names: str) -> None:
    """Take over the root logger, and the named ones, from the handlers that libraries gave them.

    Those write straight to standard error, and so would block while the log's reader pauses.
    """
    for name in names:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
    logging.basicConfig(handlers=[LibraryHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def format_exception(error: BaseException, *, with_messages: bool) -> str:
    """A traceback. An exception's message may quote a request, but its type and frames cannot."""
    if with_messages:
        return "".join(traceback.format_exception(error)).rstrip()
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    parts = [
        "".join(traceback.format_tb(each.__traceback__)) + type(each).__qualname__
        for each in reversed(chain)
    ]
    return "Traceback (most recent call last):\n" + "\nwhich led to:\n".join(parts)


def _message(record: logging.LogRecord, is_trusted: bool) -> str:
    if not is_trusted:
        # An object given in place of a template, often an exception, is all value.
        template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
        return _VALUE_STARTS.split(template, maxsplit=1)[0].rstrip()
    try:
        return record.getMessage().rstrip()
    except (TypeError, ValueError):  # The arguments do not fit the template.
        return str(record.msg)
