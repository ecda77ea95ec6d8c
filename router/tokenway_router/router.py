"""The one path that the gRPC and HTTP APIs both translate to."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenway.errors import unavailable
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link.job_rules import check_count, check_token_ids
from tokenway_common.service.tracing import Tracing
from tokenway_router.access.quotas import Quotas
from tokenway_router.access.tenants import ANONYMOUS, Tenant
from tokenway_router.metrics import RouterMetrics
from tokenway_router.models.catalog import Catalog
from tokenway_router.models.version import ModelVersion
from tokenway_router.placement.placement import Placer
from tokenway_router.pool.discovery import Resolver, resolve_with_system
from tokenway_router.pool.pool import Pool
from tokenway_router.requests.call import Call
from tokenway_router.requests.generation import Services
from tokenway_router.requests.preparation import check_sizes
from tokenway_router.settings import TICK_SECONDS, RouterSettings

Reply = TypeVar("Reply")


class Router:
    def __init__(self, settings: RouterSettings, resolve: Resolver = resolve_with_system) -> None:
        tracing = Tracing("tokenway-router")
        self.settings = settings
        self.changed = asyncio.Event()
        """Set whenever `is_ready` may have changed."""
        self.pool = Pool(settings, self._on_pool_change, resolve)
        self.catalog = Catalog(settings, self.pool)
        self.metrics = RouterMetrics(self.pool, self.catalog)
        self.services = Services(
            self.catalog,
            Placer(settings, self.pool, self.catalog),
            Quotas(settings.max_requests, settings.tenants.all if settings.tenants else ()),
            self.metrics,
            tracing,
            ThreadPoolExecutor(4, "text"),
        )
        self.calls: set[Call] = set()
        self._ticker = asyncio.create_task(self._tick())

    @property
    def draining(self) -> bool:
        return self.services.draining

    @property
    def is_ready(self) -> bool:
        return self.catalog.is_ready and not self.draining

    def authenticate(self, authorization: str) -> Tenant:
        tenants = self.settings.tenants
        return tenants.authenticate(authorization) if tenants else ANONYMOUS

    def open_call(self, tenant: Tenant) -> Call:
        self.calls.add(call := Call(self.services, tenant, self.calls.discard))
        return call

    async def tokenize(self, request: pb.TokenizeRequest, tenant: Tenant) -> pb.TokenizeResponse:
        def encode(model: ModelVersion) -> pb.TokenizeResponse:
            text, style, is_chat = model.text, model.config.prompt_format, request.HasField("chat")
            source = (
                text.render(request.chat, style, int(time.time())) if is_chat else request.prompt
            )
            if request.HasField("add_special_tokens"):
                ids = text.encode(source, request.add_special_tokens)
            else:
                ids = (
                    text.encode_chat(source, style, None) if is_chat else text.encode(source, True)
                )
            return pb.TokenizeResponse(token_ids=ids, max_model_len=model.limits.max_model_len)

        check_sizes(request)
        return await self._with_text(request.model, tenant, request.ByteSize(), encode)

    async def detokenize(
        self, request: pb.DetokenizeRequest, tenant: Tenant
    ) -> pb.DetokenizeResponse:
        def decode(model: ModelVersion) -> pb.DetokenizeResponse:
            ids = list(request.token_ids)
            check_token_ids("token_ids", ids, model.limits.vocab_size)
            text = model.text.vocabulary.decode(ids, request.skip_special_tokens)
            return pb.DetokenizeResponse(text=text)

        check_count("token_ids", len(request.token_ids), limits.TOKEN_IDS)
        return await self._with_text(request.model, tenant, request.ByteSize(), decode)

    async def drain(self) -> None:
        """Refuse new requests, and let the others finish or else tell their clients to resume."""
        self.services.draining = True
        self.changed.set()
        deadline = time.monotonic() + self.settings.drain_seconds
        while self.services.quotas.total and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for call in list(self.calls):
            call.fail_all(unavailable("the router is shutting down; resume on another"))
            call.wake()

    async def close(self) -> None:
        self._ticker.cancel()
        await self.pool.close()
        self.services.text_threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self.services.tracing.close)

    async def _with_text(
        self, asked: str, tenant: Tenant, size: int, work: Callable[[ModelVersion], Reply]
    ) -> Reply:
        services = self.services
        with contextlib.ExitStack() as held:
            services.quotas.acquire(tenant, size)
            held.callback(services.quotas.release, tenant, size)
            name = await self.catalog.name_for(asked)
            # Counted, so that a model at zero replicas gets the worker that has its tokenizer.
            self.catalog.ongoing[name] += 1
            held.callback(self.catalog.ongoing.subtract, [name])
            model = await self.catalog.served(name)
            return await asyncio.get_running_loop().run_in_executor(
                services.text_threads, work, model
            )

    def _on_pool_change(self) -> None:
        self.changed.set()
        self.catalog.notify()
        self.services.placer.vacate_draining()
        self.services.placer.retry_all()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.pool.tick()
            self.services.placer.vacate_draining()
            self.services.placer.retry_all()
            for call in list(self.calls):
                call.tick(self.settings)
