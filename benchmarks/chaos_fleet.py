"""The fleet that `benchmarks.chaos` disturbs: its tiny model, its processes and its faults."""

import asyncio
import json
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.processes import TOKENWAY, Process, Processes, free_port
from tokenway import AsyncClient, TokenwayError
from tokenway.v1 import fleet_pb2

MODEL = "chaos"
WORDS = ("red", "fox", "산", "runs", "🙂", "over", "the", "lazy", "dog")
_WORKERS = 3
_HIDDEN = 64
_LAYERS = 2
_END = "<end>"


def write_version(folder: Path, number: int) -> Path:
    """A Llama with random weights. Each version has weights and a chat template of its own."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(WORDS)], trainer)
    vocab_size = tokenizer.get_vocab_size()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": _HIDDEN,
        "intermediate_size": _HIDDEN,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    text = {"eos_token": _END, "chat_template": f"{number}: {{{{ messages[0].content }}}}\n"}
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(text))
    safetensors.numpy.save_file(_random_weights(vocab_size, number), folder / "model.safetensors")
    return folder


def _random_weights(vocab_size: int, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)

    def matrix(rows: int) -> np.ndarray:
        return random.normal(scale=0.15, size=(rows, _HIDDEN)).astype(np.float32)

    ones = np.ones(_HIDDEN, np.float32)
    weights = {
        "model.embed_tokens.weight": matrix(vocab_size),
        "model.norm.weight": ones,
        "lm_head.weight": matrix(vocab_size),
    }
    for index in range(_LAYERS):
        layer = f"model.layers.{index}"
        weights[f"{layer}.input_layernorm.weight"] = ones
        weights[f"{layer}.post_attention_layernorm.weight"] = ones
        for name in ("q", "k", "v", "o"):
            weights[f"{layer}.self_attn.{name}_proj.weight"] = matrix(_HIDDEN)
        for name in ("gate", "up", "down"):
            weights[f"{layer}.mlp.{name}_proj.weight"] = matrix(_HIDDEN)
    return weights


class ChaosFleet:
    """Two routers and three workers, with one spare address for a roll.

    No fault ends the first router, so that a leak would show in it.
    """

    def __init__(self, processes: Processes, folder: Path) -> None:
        self._processes = processes
        self._versions = [write_version(folder / f"version-{n}", n) for n in range(2)]
        self._current = 0
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(_WORKERS + 1)]
        self._spare_address = addresses[-1]
        self.workers = [self._start_worker(address, self._current) for address in addresses[:-1]]
        flags = ("--drain-timeout", 0, "--worker-wait", 300)
        self.routers = [processes.router(addresses, *flags) for _ in range(2)]

    def start_other_version(self) -> Process:
        """One more worker, at the spare address."""
        return self._start_worker(self._spare_address, 1 - self._current)

    async def end(self, process: Process, how: signal.Signals) -> None:
        process.signal(how)
        await asyncio.to_thread(process.popen.wait)

    async def until_ready(self, *others: Process) -> None:
        """Wait until each router can use the workers, and these others, and no more."""
        wanted = {worker.grpc for worker in (*self.workers, *others)}

        def has_all(workers: list[fleet_pb2.Worker]) -> bool:
            return {w.address for w in workers if w.state == fleet_pb2.WORKER_STATE_READY} == wanted

        for router in self.routers:
            await self._until(router, has_all, self.workers)

    async def restart_worker(self, how: signal.Signals) -> None:
        worker = await self._busy_worker()
        await self.end(worker, how)
        worker.start()

    async def restart_all_workers(self) -> None:
        await self._busy_worker()
        for worker in self.workers:
            worker.signal(signal.SIGKILL)
        for worker in self.workers:
            await asyncio.to_thread(worker.popen.wait)
            worker.start()

    async def restart_router(self, how: signal.Signals) -> None:
        router = await self._busy_router()
        await self.end(router, how)
        router.start()

    async def freeze_worker(self, meanwhile: Callable[[], Awaitable[None]]) -> None:
        await _freeze(await self._busy_worker(), meanwhile)

    async def freeze_router(self, meanwhile: Callable[[], Awaitable[None]]) -> None:
        await _freeze(await self._busy_router(), meanwhile)

    async def roll(self) -> None:
        """Replace the workers one by one with those of the other version."""
        for index, old in enumerate(self.workers):
            new = self.start_other_version()
            await self.until_ready(new)
            await self.end(old, signal.SIGTERM)
            self.workers[index] = new
            self._spare_address = old.grpc
        self._current = 1 - self._current

    def _start_worker(self, address: str, version: int) -> Process:
        worker = self._processes.start(
            *(*TOKENWAY, "worker", self._versions[version], "--served-model-name", MODEL),
            *("--port", address.rpartition(":")[2], "--num-threads", 1, "--device", "cpu"),
            # Small enough that requests queue, are preempted, and spill to an older version.
            *("--max-num-seqs", 16, "--num-gpu-blocks-override", 64),
        )
        worker.grpc = address
        return worker

    async def _busy_worker(self) -> Process:
        """So that a fault lands on answers that are under way."""
        workers = await self._until(
            self.routers[0], lambda workers: any(each.load.running >= 3 for each in workers)
        )
        busiest = max(workers, key=lambda each: each.load.running)
        return next(worker for worker in self.workers if worker.grpc == busiest.address)

    async def _busy_router(self) -> Process:
        router = self.routers[1]
        async with AsyncClient(router.grpc) as client:
            while (await client.list_models())[0].ongoing_requests < 3:
                await asyncio.sleep(0.01)
        return router

    async def _until(
        self,
        router: Process,
        holds: Callable[[list[fleet_pb2.Worker]], bool],
        must_live: list[Process] | None = None,
    ) -> list[fleet_pb2.Worker]:
        while True:
            for process in (router, *(must_live or ())):
                process.wait_for(lambda: True)  # Raises, with its log, if it has exited.
            try:
                async with AsyncClient(router.grpc) as client:
                    workers = await client.list_workers()
                if holds(workers):
                    return workers
            except TokenwayError:
                pass  # The router is starting.
            await asyncio.sleep(0.1)


async def _freeze(process: Process, meanwhile: Callable[[], Awaitable[None]]) -> None:
    process.signal(signal.SIGSTOP)
    try:
        await meanwhile()
    finally:
        process.signal(signal.SIGCONT)
