"""Driving an engine with no service around it."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from tokenway.errors import ConfigError, TokenwayError
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING, check_job
from tokenway_worker.engines.interface import Engine


class Runner:
    """Runs batches of jobs to their end, and keeps count."""

    def __init__(self, engine: Engine) -> None:
        self.description, self.assets = engine.describe()
        self.completed = 0
        self.prompt_tokens = 0
        self.output_tokens = 0
        self.failures: Counter[str] = Counter()
        self._engine = engine
        self._updates = engine.updates()
        self._ids = itertools.count()

    def job(self, prompt_ids: Sequence[int], output_tokens: int, seed: int) -> link.Job:
        """A job for exactly this many tokens. Raises `ConfigError` if the engine cannot run it."""
        job = link.Job(prompt_ids=prompt_ids, max_tokens=output_tokens, sampling=NEUTRAL_SAMPLING)
        job.sampling.seed = seed % 2**63
        try:
            check_job(job, self.description)
        except TokenwayError as error:
            raise ConfigError(error.message) from None
        return job

    async def run(
        self, jobs: Sequence[link.Job], on_done: Callable[[], None] = lambda: None
    ) -> None:
        running = {next(self._ids): job for job in jobs}
        tokens: Counter[int] = Counter()
        for request_id, job in running.items():
            await self._engine.start(request_id, job)
        while running:
            updates = await anext(self._updates)
            tokens.update(updates.tokens.request_ids)
            for request_id, outcome in updates.endings:
                job = running.pop(request_id)
                if isinstance(outcome, TokenwayError):
                    self.failures[outcome.code.name.lower()] += 1
                else:
                    self.completed += 1
                    self.prompt_tokens += len(job.prompt_ids)
                    self.output_tokens += tokens[request_id]
                on_done()
