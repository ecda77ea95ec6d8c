"""What happens around every handler: the key, CORS, the request id and the shape of a failure."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar

from aiohttp import typedefs, web

from tokenway.errors import Reason, TokenwayError, invalid, quoted
from tokenway_common.link import limits
from tokenway_common.service.garbage_collector import release_frames
from tokenway_router.api.http import cors
from tokenway_router.api.http.errors import ErrorFormat, error_response
from tokenway_router.api.http.exchange import Exchange, Handler, Route
from tokenway_router.api.http.probes import PATHS_WITHOUT_KEY
from tokenway_router.api.http.reading import BodyReader
from tokenway_router.requests.report import unexpected_error
from tokenway_router.router import Router

_exchange: ContextVar[Exchange] = ContextVar("exchange")
"""The request at hand. aiohttp gives each a task, and so a context, of its own."""


class Application:
    """Builds aiohttp's application, and knows on which connections a handler runs."""

    def __init__(
        self,
        router: Router,
        routes: Iterable[Route],
        error_format_for: Callable[[str], ErrorFormat],
    ) -> None:
        self.busy_connections: set[web.RequestHandler] = set()
        self._router = router
        self._error_format_for = error_format_for
        self._reader = BodyReader(router.text_executor)
        self.aiohttp = web.Application(middlewares=[self._guard])
        self.aiohttp.on_response_prepare.append(self._add_headers)
        self.aiohttp.add_routes(
            web.route(route.method, route.path, _with_exchange(route.handler)) for route in routes
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: typedefs.Handler) -> web.StreamResponse:
        exchange = Exchange(request, self._router, self._reader)
        _exchange.set(exchange)
        self.busy_connections.add(request.protocol)
        try:
            if cors.is_preflight(request):
                return cors.answer_preflight(request, self._router.settings.allowed_origins)
            if request.path not in PATHS_WITHOUT_KEY:
                exchange.authenticate()
            return await handler(request)
        except TokenwayError as error:
            return self._refuse(exchange, error)
        except web.HTTPClientError as error:
            return self._refuse(exchange, _as_failure(request, error), error.status)
        except ConnectionError:
            return web.Response(status=499)  # The client has left, and nobody reads this.
        except Exception:
            return self._refuse(exchange, unexpected_error(exchange.request_id))
        finally:
            self.busy_connections.discard(request.protocol)

    def _refuse(
        self, exchange: Exchange, error: TokenwayError, status: int | None = None
    ) -> web.Response:
        path = exchange.request.path
        if not (exchange.has_submitted or path in PATHS_WITHOUT_KEY):
            self._router.record_refusal(exchange.tenant, error, exchange.request_id)
        release_frames(error)
        reply = self._error_format_for(path)(error)
        if status:
            reply = reply._replace(status=status)
        return error_response(error, reply)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if exchange := _exchange.get(None):
            response.headers["x-request-id"] = exchange.request_id
            cors.add_headers(request, response, self._router.settings.allowed_origins)


def _with_exchange(handler: Handler) -> typedefs.Handler:
    async def handle(_request: web.Request) -> web.StreamResponse:
        return await handler(_exchange.get())

    return handle


def _as_failure(request: web.Request, error: web.HTTPClientError) -> TokenwayError:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        cause = f"the body is larger than the limit of {limits.MESSAGE_BYTES} bytes"
        return invalid(cause, reason=Reason.TOO_LARGE)
    return invalid(f"{request.method} {quoted(request.path)}: {error.reason.lower()}")
