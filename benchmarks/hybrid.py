"""The prefill of a hybrid model beside transformers', in process and in alternation.

The weights are random, in the shape of Qwen3.5-0.8B with a smaller vocabulary: 0.53B in all.
"""

import argparse
import functools
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.multiply_adds import multiply_add_flops
from benchmarks.spread import median_and_range
from tokenway_common.service import machine
from tokenway_tools.tables import print_table
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.cpu.runtime.runner import CpuRunner
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.models.sizes import layer_parameters_read
from tokenway_worker.native.scheduling.sequence import Span, placed_sequence
from tokenway_worker.native.weights.sources import SafetensorsWeights

_STEP_TOKENS = 512
_SHAPE = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def _load(folder: Path, length: int) -> CpuRunner:
    spec = read_spec(read_model_config(folder, {}))
    layout = Layout(spec, torch.bfloat16, 16, length, _STEP_TOKENS, max_sequences=1)
    runner = CpuRunner(layout, machine.core_count())
    runner.load(functools.partial(Decoder, layout, SafetensorsWeights(folder, lambda *_: None)))
    runner.allocate(layout.blocks_for(length))
    return runner


def _prefill(runner: CpuRunner, tokens: list[int]) -> torch.Tensor:
    sequence = placed_sequence(tokens, [range(runner.layout.blocks_for(len(tokens)))])
    for start in range(0, len(tokens), _STEP_TOKENS):
        runner.forward(Batch.of([Span(sequence, start, min(len(tokens), start + _STEP_TOKENS))]))
    return runner.logits(np.array([(len(tokens) - 1) % _STEP_TOKENS], np.int32))[0]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _print_shares(profiles: dict[int, Counter[str]]) -> None:
    totals = sum(profiles.values(), Counter[str]())
    rows = [
        (name, *(f"{each[name] / each.total():.1%}" for each in profiles.values()))
        for name, _ in totals.most_common()
    ]
    print_table(("Share of the time", *map(str, profiles)), rows)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer-dtype",
        choices=("bfloat16", "float32"),
        default="bfloat16",
        help="without AVX-512, transformers multiplies far faster in float32",
    )
    args = parser.parse_args()
    config = transformers.Qwen3_5TextConfig(**_SHAPE)
    peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        runner = _load(Path(folder), max(args.lengths))
    peer.to(getattr(torch, args.peer_dtype))
    rows = []
    profiles = {}
    for length in args.lengths:
        tokens = random.Random(length).choices(range(config.vocab_size), k=length)
        ours = functools.partial(_prefill, runner, tokens)
        theirs = functools.partial(peer, torch.tensor([tokens]), logits_to_keep=1)
        agreement = torch.cosine_similarity(ours(), theirs().logits[0, 0].float(), dim=0)
        runner.take_profile()
        pairs = [(_seconds(ours), _seconds(theirs)) for _ in range(args.rounds)]
        profiles[length] = runner.take_profile()
        speeds = [f"{length / statistics.median(each):.0f}" for each in zip(*pairs, strict=True)]
        ratios = [slow / fast for fast, slow in pairs]
        ratio = median_and_range(ratios)
        rows.append((length, *speeds, ratio, f"{agreement:.4f}"))
    print_table(("Prompt", "Tokens/s", "transformers", "Ratio", "Cosine of the logits"), rows)
    _print_shares(profiles)
    flops = max(multiply_add_flops(machine.core_count()) for _ in range(args.rounds))
    most = flops / (2 * layer_parameters_read(runner.layout.spec, 1))
    print(f"Float32 multiply-adds alone: {flops / 1e9:.0f} GFLOP/s, or {most:.0f} tokens/s")


if __name__ == "__main__":
    main()
