"""One call to embed or rerank, from its admission to its line in the log."""

import asyncio
import contextlib
import functools
import time

from tokenway.errors import TokenwayError, deadline_passed, unavailable
from tokenway_common.link import limits
from tokenway_common.service.garbage_collector import release_frames
from tokenway_common.service.tracing import TraceContext
from tokenway_router.access.tenants import Tenant
from tokenway_router.models.catalog import Selector
from tokenway_router.models.version import ModelVersion, public_fingerprint
from tokenway_router.requests.pooling.jobs import JobSet, WorkersReplaced
from tokenway_router.requests.pooling.preparation import PreparedJobs, prepare_jobs
from tokenway_router.requests.pooling.request import PoolingRequest, PoolingResult
from tokenway_router.requests.report import CANCELLED, Report, unexpected_error
from tokenway_router.requests.services import Services
from tokenway_router.requests.versions import prepare_for_one_of

_MOST_BEGINNINGS = 4
"""Without a limit, an input that kills workers could go from version to version for ever."""


class PoolingCall:
    """Runs a call to embed or rerank, in one place of the quota however many inputs it has.

    It answers all at once, so if its workers are replaced it begins again on the new ones, and no
    reply mixes the numbers of two versions.
    """

    def __init__(
        self,
        services: Services,
        tenant: Tenant,
        request: PoolingRequest,
        request_id: str,
        trace: TraceContext,
        timeout: float | None,
    ) -> None:
        self._services = services
        self._tenant = tenant
        self._request = request
        span = services.tracing.span("router.pool", trace)
        self._report = Report(request_id, tenant.name, span, services.metrics)
        if timeout is not None and timeout >= limits.TIMEOUT_SECONDS:
            timeout = None
        self._expires_at = None if timeout is None else time.monotonic() + timeout
        self._deadline = asyncio.timeout(timeout)
        self._interruption: TokenwayError | None = None

    async def run(self) -> PoolingResult:
        try:
            async with self._deadline:
                result = await self._admit_and_compute()
        except asyncio.CancelledError:
            self._report.end(CANCELLED, prompt_tokens=0, generated_tokens=0)
            raise
        except TimeoutError:
            error = self._interruption or deadline_passed()
        except TokenwayError as refusal:
            error = refusal
        except Exception:
            error = unexpected_error(self._report.request_id)
        else:
            self._report.end("stop", result.prompt_tokens, generated_tokens=0)
            return result
        self._report.end(error, prompt_tokens=0, generated_tokens=0)
        raise error

    def interrupt(self, error: TokenwayError) -> None:
        """Let `run` raise this, whatever it is waiting for."""
        if not self._deadline.expired():
            self._interruption = error
            self._deadline.reschedule(asyncio.get_running_loop().time())

    async def _admit_and_compute(self) -> PoolingResult:
        services = self._services
        request = self._request
        if services.draining:
            raise unavailable("the router is shutting down")
        request.check_sizes()
        with contextlib.ExitStack() as held:
            services.quotas.acquire(self._tenant, request.size)
            held.callback(services.quotas.release, self._tenant, request.size)
            selector = await services.lookup.model(request.model)
            self._report.model = selector.name
            services.catalog.ongoing[selector.name] += 1
            held.callback(services.catalog.ongoing.subtract, [selector.name])
            if refusal := services.placer.sure_refusal(selector.name, self._tenant.name):
                raise refusal
            for beginning in range(_MOST_BEGINNINGS):
                try:
                    return await self._compute(selector, is_new=beginning == 0)
                except WorkersReplaced as replaced:
                    release_frames(replaced)
        raise unavailable(f"the workers of {selector.name} keep being replaced")

    async def _compute(self, selector: Selector, is_new: bool) -> PoolingResult:
        services = self._services
        has_waited = not (is_new and services.catalog.versions(selector.name))
        versions = await services.lookup.versions(selector, may_be_refused=is_new)
        prepared = await prepare_for_one_of(versions, services.placer, self._prepare_for)
        version = prepared.version
        self._report.version = version.id
        jobs = JobSet(services, prepared, self._report, self._expires_at)
        rows = await jobs.run(has_waited)
        return PoolingResult(
            model=version.name,
            version=version.id,
            fingerprint=public_fingerprint(version.id, jobs.arithmetic),
            prompt_tokens=sum(len(job.prompt_ids) for job in prepared.jobs),
            rows=rows,
        )

    async def _prepare_for(self, version: ModelVersion) -> PreparedJobs:
        work = functools.partial(prepare_jobs, self._request, version, self._tenant)
        executor = self._services.text_executor
        return await executor.run(self._request.size, work, tenant=self._tenant.name)
