"""Reading a request's JSON body in bounded time and memory."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from tokenway.errors import Reason, TokenwayError, busy, invalid
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_common.link import limits
from tokenway_router.text.executor import TextExecutor

Result = TypeVar("Result")

MAX_VALUES = 2**21
MAX_COMPOUND_VALUES = 2**18
"""The most strings, arrays and objects, which cost far more than numbers do."""
MAX_HELD_BYTES = 256 * 2**20
"""The most bytes of one tenant's bodies that are arriving, or waiting to be parsed."""
_INLINE_BYTES = 32 * 2**10
"""A body up to this size is parsed faster than a thread could be woken."""
_ARRIVAL_SECONDS = 60


class BodyReader:
    def __init__(self, executor: TextExecutor) -> None:
        self._executor = executor
        self._held_bytes: Counter[str] = Counter()

    async def read(
        self, request: web.Request, tenant: str, translate: Callable[[object], Result]
    ) -> Result:
        """What `translate` makes of the body's JSON. For a large body it runs in a thread."""
        _check_length(request.content_length or 0)
        content = bytearray()
        try:
            await self._receive(request, tenant, content)
            if len(content) <= _INLINE_BYTES:
                return _parse(content, translate)
            return await self._executor.run(len(content), _parse, content, translate, tenant=tenant)
        finally:
            self._held_bytes[tenant] -= len(content)

    async def _receive(self, request: web.Request, tenant: str, content: bytearray) -> None:
        try:
            async with asyncio.timeout(_ARRIVAL_SECONDS):
                while chunk := await request.content.readany():
                    content += chunk
                    self._held_bytes[tenant] += len(chunk)
                    _check_length(len(content))
                    if len(content) > _INLINE_BYTES and self._held_bytes[tenant] > MAX_HELD_BYTES:
                        raise busy("too many large bodies of this tenant are waiting to be read")
        except (TimeoutError, web.RequestPayloadError):
            cause = f"the body is damaged, or did not arrive within {_ARRIVAL_SECONDS} seconds"
            raise invalid(cause) from None


def _check_length(length: int) -> None:
    if length > limits.MESSAGE_BYTES:
        raise web.HTTPRequestEntityTooLarge(limits.MESSAGE_BYTES, length)


def _parse(content: bytearray, translate: Callable[[object], Result]) -> Result:
    if len(content) > MAX_COMPOUND_VALUES:
        _check_value_counts(content)
    try:
        given = parse_json(content.decode("utf-8-sig"))
    except (JsonError, UnicodeDecodeError) as error:
        raise invalid(f"the body is not JSON in UTF-8: {error}") from None
    return translate(given)


def _check_value_counts(content: bytearray) -> None:
    """Refuses a body with too many JSON values.

    It counts without parsing: a parser holds the GIL, and makes 80 bytes of every `[],`.
    """
    unescaped = bytes(content).replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    if strings > MAX_COMPOUND_VALUES:
        raise _too_many(MAX_COMPOUND_VALUES, "strings, arrays and objects")
    structure = b"".join(unescaped.split(b'"')[::2])
    if strings + structure.count(b"[") + structure.count(b"{") > MAX_COMPOUND_VALUES:
        raise _too_many(MAX_COMPOUND_VALUES, "strings, arrays and objects")
    if structure.count(b",") >= MAX_VALUES:
        raise _too_many(MAX_VALUES, "values")


def _too_many(limit: int, what: str) -> TokenwayError:
    return invalid(f"the body has more than {limit} JSON {what}", reason=Reason.TOO_LARGE)
