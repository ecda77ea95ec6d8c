"""On a GPU, with no network: the kernel, graph and invariance tests, and then decoding speed.

Random weights in the shapes of Llama-3.2-3B and Llama-3.1-8B run with batch invariance on and off,
beside transformers and the card's measured ceilings. `--toy` rehearses it all on a CPU.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.ceilings import Ceilings
from tokenway_common.config.engine.sidecar import layer_of, resolve_options
from tokenway_tools.bench.load.runner import Runner
from tokenway_tools.tables import print_table
from tokenway_worker.native.models.registry import read_spec

_ROOT = Path(__file__).parent.parent
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


class Plan(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    batches: tuple[int, ...]
    prompt: int
    steps: int
    dtype: str
    device: str
    tests: str


_REAL = Plan(
    {
        "Llama-3.2-3B": (3072, 8192, 28, 24, 8, 128256),
        "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128256),
    },
    batches=(1, 256),
    prompt=128,
    steps=64,
    dtype="bfloat16",
    device="cuda",
    tests="(cuda or graphs) and not compiles",
)
_TOY = Plan({"toy": (16, 16, 1, 1, 1, 256)}, (1, 2), 2, 2, "float16", "cpu", "graph_sizes")


def _write_model(folder: Path, sizes: tuple[int, ...], plan: Plan) -> dict[str, Any]:
    config: dict[str, Any] = dict(zip(_KEYS, sizes, strict=True))
    config |= {
        "model_type": "llama",
        "max_position_embeddings": 2 * (plan.prompt + plan.steps),
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: n for n, character in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return config


def _step_seconds(generate: Callable[[int, int], object], plan: Plan) -> list[float]:
    """The extra time of a longer answer, so that prefill cancels out."""

    def seconds(batch: int, tokens: int) -> float:
        began = time.perf_counter()
        generate(batch, tokens)
        return time.perf_counter() - began

    results = []
    for batch in plan.batches:
        seconds(batch, 2)
        results.append((seconds(batch, 1 + plan.steps) - seconds(batch, 1)) / plan.steps)
    return results


def _tokenway(folder: Path, plan: Plan, invariant: bool) -> list[float]:
    from tokenway_worker.native.startup.loader import load_engine

    most = max(plan.batches)
    options = {
        "kernels": "cuda",
        "load_format": "dummy",
        "dtype": plan.dtype,
        "batch_invariant": invariant,
    }
    # One step takes all prompts, so that every later one decodes the whole batch.
    sizes = {"max_num_seqs": most, "max_num_batched_tokens": most * plan.prompt}
    engine = load_engine(str(folder), resolve_options([layer_of(options | sizes, "benchmark")]))
    with asyncio.Runner() as loop:
        runner = Runner(engine)
        vocabulary = range(runner.description.vocab_size)

        def generate(batch: int, tokens: int) -> None:
            prompts = (random.choices(vocabulary, k=plan.prompt) for _ in range(batch))
            loop.run(
                runner.run([runner.job(ids, tokens, seed) for seed, ids in enumerate(prompts)])
            )
            if runner.failures:
                raise RuntimeError(runner.failures)

        try:
            return _step_seconds(generate, plan)
        finally:
            loop.run(engine.close())


def _transformers(folder: Path, plan: Plan) -> list[float]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(plan.device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=plan.dtype
        )

    def generate(batch: int, tokens: int) -> object:
        ids = torch.randint(1, model.config.vocab_size, (batch, plan.prompt), device=plan.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        return model.generate(ids, do_sample=True, top_k=0, **lengths).cpu()

    return _step_seconds(generate, plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    plan, began = _TOY if parser.parse_args().toy else _REAL, time.monotonic()
    if plan is _REAL and not torch.cuda.is_available():
        sys.exit("torch finds no GPU; --toy rehearses this command on the CPU")
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(plan is _TOY))}
    tests = subprocess.call(
        [sys.executable, "-m", "pytest", "-q", "tests/worker/native", "-k", plan.tests], cwd=_ROOT
    )
    rows = []
    # A process for each run, which gives all of the card's memory back.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as fresh:
        ceilings = fresh.submit(Ceilings.measure, plan.device).result()
        for name, sizes in plan.shapes.items():
            with tempfile.TemporaryDirectory() as path:
                shape = read_spec(_write_model(folder := Path(path), sizes, plan))
                runs = [
                    fresh.submit(_tokenway, folder, plan, invariant) for invariant in (True, False)
                ]
                columns = [
                    run.result() for run in (*runs, fresh.submit(_transformers, folder, plan))
                ]
            for batch, *times in zip(plan.batches, *columns, strict=True):
                limit = ceilings.step_seconds(shape, batch, plan.prompt + plan.steps / 2)
                rows.append(
                    (
                        name,
                        batch,
                        *(f"{1000 * t:.2f}" for t in (*times, limit)),
                        f"{limit / times[0]:.0%}",
                    )
                )
    card = "a CPU, as a rehearsal" if plan is _TOY else torch.cuda.get_device_name()
    headers = (
        "Shape",
        "Batch",
        "Invariant",
        "Not invariant",
        "transformers",
        "Limit",
        "Share of limit",
    )
    print_table(headers, rows, f"Milliseconds a step on {card}")
    print(f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops / 1e12:.2f} TFLOP/s")
    print(
        f"Tests {'FAILED' if tests else 'passed'}; {time.monotonic() - began:.0f} seconds in all."
    )
    sys.exit(tests)


if __name__ == "__main__":
    main()
