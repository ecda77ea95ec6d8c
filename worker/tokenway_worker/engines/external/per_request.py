"""`Engine` over an engine that gives each request a stream of its own."""

import abc
import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self

import structlog
from grpc import StatusCode

from tokenway.errors import TokenwayError, invalid, printable
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import GREEDY_BELOW, NEUTRAL_SAMPLING
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.engines.external.arguments import Arguments
from tokenway_worker.engines.external.reaper import start_reaper
from tokenway_worker.engines.interface import Outcome, Updates
from tokenway_worker.engines.loading_thread import on_daemon_thread

log = structlog.get_logger()


@dataclass
class Output:
    """What is new for one request."""

    token_ids: list[int]
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    cached_tokens: int = 0
    outcome: Outcome | None = None


class PerRequestEngine(abc.ABC):
    """A resumed answer becomes part of the prompt, so such an engine is never reproducible."""

    def __init__(self, model: str, arguments: Arguments) -> None:
        """Reads the text files, so that a model without a tokenizer is refused before it loads."""
        options = arguments.shared
        for name, reason in arguments.inactive.items():
            log.warning("option has no effect", option=name, reason=reason)
        self._folder = checkpoint.locate(
            model, checkpoint.TEXT_FILES, options.revision, options.download_dir
        )
        self._config = (
            checkpoint.read_optional_json(self._folder / "config.json") | options.hf_overrides
        )
        self._assets = load_text_assets(self._folder, self._config, options)
        self._names = [printable(name) for name in options.served_model_name or [model]]
        self._arguments = arguments
        self._pending = Updates()
        self._has_updates = asyncio.Event()
        self._pumps: dict[int, asyncio.Task[None]] = {}
        self._load: fleet_pb2.Load | None = None
        self._reaper = start_reaper()
        if sys.platform == "linux":
            # The engine's ranks share this machine.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    @classmethod
    async def load(cls, model: str, arguments: Arguments) -> Self:
        """Start the engine, and warm it up."""
        engine = await on_daemon_thread(lambda: cls(model, arguments))
        job = link.Job(prompt_ids=[0], max_tokens=2, sampling=NEUTRAL_SAMPLING)
        async for _ in await engine.open_stream("warm-up", job):
            pass
        return engine

    @abc.abstractmethod
    async def open_stream(self, name: str, job: link.Job) -> AsyncGenerator[Output, None]:
        """Raises `ValueError` for a request that the engine refuses."""

    @abc.abstractmethod
    async def abort(self, name: str) -> None: ...

    @abc.abstractmethod
    def check_health(self) -> None:
        """Raises if the engine has died."""

    @abc.abstractmethod
    def shut_down(self) -> None: ...

    def complete_description(self, known: link.Description) -> None:
        """Adds to what only the engine can say."""
        given = self._arguments.for_engine
        known.model_names.extend(self._names)
        known.weights_digest = checkpoint.weights_digest(
            self._folder, self._config, given.get("load_format") == "dummy"
        )
        known.fingerprint = checkpoint.digest_of(
            known.weights_digest, known.engine, sorted(given.items())
        )
        self._description = known

    def describe(self) -> tuple[link.Description, link.TextAssets]:
        return self._description, self._assets

    async def start(self, request_id: int, job: link.Job) -> None:
        # Of fixed width, because SGLang aborts every request whose name starts with the given one.
        name = f"tokenway-{request_id:016x}"
        try:
            outputs = await self.open_stream(name, job)
        except asyncio.CancelledError:
            await self.abort(name)
            raise
        except Exception as error:
            raise self.as_failure(error) from None
        self._pumps[request_id] = asyncio.create_task(self._pump(request_id, name, job, outputs))
        await asyncio.sleep(0)  # A task that is cancelled before it has begun would abort nothing.

    def cancel(self, request_id: int) -> None:
        if pump := self._pumps.get(request_id):
            pump.cancel()

    async def updates(self) -> AsyncIterator[Updates]:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_updates.wait(), 0.5)
            self.check_health()
            self._has_updates.clear()
            updates, self._pending = self._pending, Updates(self._pending.step)
            updates.load = self._load
            yield updates

    async def close(self) -> None:
        for pump in self._pumps.values():
            pump.cancel()
        await asyncio.gather(*self._pumps.values(), return_exceptions=True)
        try:
            self.shut_down()
        finally:
            self._reaper.communicate()

    def note_progress(self, load: fleet_pb2.Load | None = None) -> None:
        self._pending.step += 1
        self._load = self._load if load is None else load
        self._has_updates.set()

    def as_failure(self, error: Exception) -> TokenwayError:
        if isinstance(error, ValueError):
            return invalid(str(error)[:500])
        try:
            self.check_health()
        except Exception:
            return TokenwayError(StatusCode.UNAVAILABLE, "the engine has died")
        return TokenwayError(StatusCode.INTERNAL, f"the engine failed: {str(error)[:500]}")

    async def _pump(
        self, request_id: int, name: str, job: link.Job, outputs: AsyncGenerator[Output, None]
    ) -> None:
        position, is_first, must_abort = len(job.generated_ids), True, False
        try:
            async for output in outputs:
                pending = self._pending
                if is_first:
                    is_first = False
                    pending.scheduled.append((request_id, output.cached_tokens))
                if output.prompt_logprobs:
                    pending.prompt_logprobs.append((request_id, 1, output.prompt_logprobs))
                for index, token_id in enumerate(output.token_ids if job.max_tokens else ()):
                    logprobs = output.logprobs[index] if output.logprobs else None
                    pending.tokens.append((request_id, token_id, position, logprobs))
                    position += 1
                    # An engine that is told to ignore its end tokens may ignore these too.
                    if token_id in job.stop_token_ids:
                        must_abort, output.outcome = output.outcome is None, pb.FINISH_REASON_STOP
                        break
                self.note_progress()
                if output.outcome is not None:
                    pending.endings.append((request_id, output.outcome))
                    break
        except asyncio.CancelledError:
            must_abort = True
        except Exception as error:
            # If the engine has died, `updates` says so first, and the request moves on.
            self._pending.endings.append((request_id, self.as_failure(error)))
            self.note_progress()
        finally:
            del self._pumps[request_id]
            if must_abort:
                await self.abort(name)
            await outputs.aclose()


def shared_sampling(job: link.Job) -> dict[str, Any]:
    """The sampling arguments that vLLM and SGLang name alike."""
    sampling = job.sampling
    names = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    return {name: getattr(sampling, name) for name in names} | {
        "temperature": 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
        "top_k": sampling.top_k or -1,
        "stop_token_ids": list(job.stop_token_ids),
    }


def remaining(job: link.Job) -> tuple[int, int]:
    """The least and the most tokens still to generate."""
    done = len(job.generated_ids)
    return max(0, job.min_tokens - done), max(1, job.max_tokens - done)


def finite(logprob: float) -> float:
    """JSON has no minus infinity, and OpenAI writes this in its place."""
    return logprob if logprob > -9999 else -9999
