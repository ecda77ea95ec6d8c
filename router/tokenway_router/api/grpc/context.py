"""Reading a gRPC call's metadata, and ending the call with an error."""

import asyncio
import urllib.parse
from typing import Any, NoReturn

import grpc

from tokenway.errors import TokenwayError, printable
from tokenway.transport import FIELD_KEY, PUSHBACK_KEY, REASON_KEY
from tokenway_common.service.garbage_collector import release_frames

Context = grpc.aio.ServicerContext[Any, Any]

# Clients accept 8 KiB of trailers, and percent-encoding can turn a character into 12 bytes.
_MESSAGE_LENGTH = 700
_TRAILER_LENGTH = 128


def metadata(context: Context) -> dict[str, str]:
    """The call's text metadata."""
    pairs = context.invocation_metadata() or ()
    return {key: value for key, value in pairs if isinstance(value, str)}


async def abort(context: Context, error: TokenwayError, request_id: str = "-") -> NoReturn:
    """End the call with this error as its status."""
    # The id also tells a client that this status is the router's, and not a proxy's cut.
    trailers = [("x-request-id", _encoded(request_id)), (REASON_KEY, error.reason.value)]
    if error.field:
        trailers.append((FIELD_KEY, _encoded(error.field)))
    if error.retry_after:
        trailers.append((PUSHBACK_KEY, str(round(1000 * error.retry_after))))
    release_frames(error)
    try:
        await context.abort(error.code, printable(error.message)[:_MESSAGE_LENGTH], tuple(trailers))
    except grpc.aio.AbortError as aborted:
        # gRPC keeps this one, which has yet to pass through the handler.
        asyncio.get_running_loop().call_soon(release_frames, aborted)
        raise
    raise AssertionError("abort always raises")


def _encoded(text: str) -> str:
    return urllib.parse.quote(printable(text)[:_TRAILER_LENGTH])
