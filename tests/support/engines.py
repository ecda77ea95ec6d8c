"""Engines for tests: one that follows a script, and a wrapper that injects faults into any."""

import asyncio

from tests.support import checkpoints
from tokenway.errors import ConfigError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.sidecar import layer_of, resolve_options
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_worker.engines.interface import AdapterIdentity, Ending, Scheduled, Updates

WORDS = (
    checkpoints.byte_level_tokenizer().encode("the quick brown fox jumps over the lazy dog ").ids
)


def native(folder, **options):
    from tokenway_worker.native.startup.loader import load_engine

    options = {
        "served_model_name": "tiny",
        "num_threads": 1,
        "num_gpu_blocks_override": 256,
    } | options
    return load_engine(
        str(folder), resolve_options([layer_of({"device": "cpu"} | options, "test")])
    )


def job(prompt_ids=(10, 11), max_tokens=3, sampling=None, **fields):
    """A valid job, unless the arguments make it otherwise."""
    made = link.Job(prompt_ids=prompt_ids, max_tokens=max_tokens, **fields)
    made.sampling.MergeFrom(NEUTRAL_SAMPLING)
    made.sampling.MergeFrom(pb.Sampling(**sampling or {}))
    return made


def ids_of(*pieces):
    return [i for piece in pieces for i in checkpoints.byte_level_tokenizer().encode(piece).ids]


class Scripted:
    """Answers with `script` and then the end token, or without one with words for ever.

    It stops before position `hold_at` until `release` is called. Its adapters are the entries of
    `adapter_files`, a digest for each path, and `lora_modules` gives some of those paths a name.
    """

    def __init__(
        self,
        script=None,
        *,
        name="tiny",
        pause=0.0,
        hold_at=None,
        template=None,
        adapter_files=None,
        lora_modules=None,
        **described,
    ):
        self.script = script
        self.pause = pause
        self.hold_at = hold_at
        self.jobs = []
        self.cancelled = []
        self.active = {}
        self.adapter_files = adapter_files or {}
        self._configured = [
            link.Adapter(name=name, path=path, digest=self.adapter_files[path], rank=8)
            for name, path in (lora_modules or {}).items()
        ]
        self.loaded_adapters = {adapter.digest for adapter in self._configured}
        self._wake = asyncio.Event()
        self._scheduled = set()
        self._assets = link.TextAssets(
            tokenizer_json=checkpoints.byte_level_tokenizer().to_str(),
            chat_templates={"default": template or checkpoints.TEMPLATE},
            eos_token_ids=[checkpoints.END],
        )
        defaults = {
            "model_names": [name],
            "engine": "scripted",
            "weights_digest": "weights",
            "fingerprint": "arithmetic",
            "vocab_size": checkpoints.VOCAB_SIZE,
            "max_model_len": 2**17,
            "max_request_tokens": 2**17,
            "max_logprobs": 20,
            "max_running": 64,
            "max_loras": 2,
            "max_lora_rank": 16,
            "batch_invariant": True,
            "features": link.Feature.values()[1:],
        }
        self._description = link.Description(**defaults | described)

    def describe(self):
        return self._description, self._assets

    def configured_adapters(self):
        return self._configured

    async def load_adapter(self, path):
        if path not in self.adapter_files:
            raise ConfigError(f"{path}: no such folder")
        self.loaded_adapters.add(self.adapter_files[path])
        return AdapterIdentity(self.adapter_files[path], rank=8)

    def unload_adapter(self, digest):
        self.loaded_adapters.remove(digest)

    def release(self):
        self.hold_at = None
        self._wake.set()

    async def start(self, request_id, job):
        assert not job.HasField("adapter") or job.adapter.digest in self.loaded_adapters
        self.jobs.append(job)
        self.active[request_id] = [job, len(job.generated_ids)]
        self._wake.set()

    def cancel(self, request_id):
        if self.active.pop(request_id, None):
            self.cancelled.append(request_id)

    async def updates(self):
        step = 0
        while True:
            self._wake.clear()
            step += 1
            updates = Updates(step)
            for request_id in list(self.active)[: self._description.max_running]:
                self._advance(request_id, updates)
            if updates.tokens or updates.scheduled:
                yield updates
                await asyncio.sleep(self.pause)
            else:
                await self._wake.wait()

    async def close(self):
        pass

    def _advance(self, request_id, updates):
        job, position = self.active[request_id]
        if request_id not in self._scheduled:
            self._scheduled.add(request_id)
            updates.scheduled.append(Scheduled(request_id, cached_tokens=0))
        if position == self.hold_at:
            return
        token = WORDS[position % len(WORDS)]
        if self.script is not None:
            token = self.script[position] if position < len(self.script) else checkpoints.END
        logprobs = None
        if job.HasField("logprobs"):
            top = [pb.Logprob(token_id=3 + n, logprob=-1 - n) for n in range(job.logprobs)]
            logprobs = pb.TokenLogprobs(chosen=pb.Logprob(token_id=token, logprob=-0.5), top=top)
        updates.tokens.add(request_id, token, position, logprobs)
        self.active[request_id][1] += 1
        if token in job.stop_token_ids or position + 1 >= job.max_tokens:
            del self.active[request_id]
            stopped = token in job.stop_token_ids
            reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
            updates.endings.append(Ending(request_id, reason))


class Tripwire:
    """Calls `action` before the token at position `at` is delivered, once for each arming.

    A kill takes a moment, in which a fast engine may finish. With `halts`, it delivers no more.
    """

    def __init__(self, halts=False):
        self._halts = halts
        self.at = None
        self.fired = 0

    def around(self, engine, action):
        inner = engine.updates

        async def updates():
            async for batch in inner():
                if self.at in batch.tokens.positions:
                    self.at = None
                    self.fired += 1
                    action()
                    if self._halts:
                        await asyncio.Future()
                yield batch

        engine.updates = updates
        return engine
