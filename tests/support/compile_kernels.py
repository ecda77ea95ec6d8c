"""Compiles the CUDA kernels for a card that is not there, and reports on the machine code.

usage: python -m tests.support.compile_kernels CAPABILITY [PART ...]
"""

import dataclasses
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenway_worker.native.backends.cuda.cards.gpu import launch_options
from tokenway_worker.native.backends.cuda.cards.interface import Card, Launching
from tokenway_worker.native.backends.cuda.cards.kernel_cache import KernelCache
from tokenway_worker.native.backends.cuda.kernels import delta_net, encoding, experts, rowwise
from tokenway_worker.native.backends.cuda.kernels.attention import Operands
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue, apply_epilogue
from tokenway_worker.native.backends.cuda.kernels.products import AdapterTerms, product
from tokenway_worker.native.backends.cuda.kernels.rotation import HeadNorms, rotate_and_cache
from tokenway_worker.native.backends.cuda.kernels.weights import Matrix
from tokenway_worker.native.backends.cuda.packing import Packing
from tokenway_worker.native.backends.cuda.sampler.host import Sampler
from tokenway_worker.native.backends.cuda.steps.inputs import Sections
from tokenway_worker.native.backends.cuda.steps.paged_attention import (
    SPLIT,
    AttentionTiles,
    PagedAttention,
    attention_shape,
)
from tokenway_worker.native.backends.cuda.tuning.attention import split_tiles, walk_tiles
from tokenway_worker.native.backends.cuda.tuning.products import (
    FLOAT32_TILE,
    ProductCase,
    tiles_for,
)
from tokenway_worker.native.models.encoder_ops import Embeddings, LayerNorm
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.ops import DeltaNet
from tokenway_worker.native.models.spec import (
    Activation,
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Routing,
)
from tokenway_worker.native.weights.formats import WeightFormat
from tokenway_worker.native.weights.linear import LinearWeights
from tokenway_worker.native.weights.quantization import Scheme
from tokenway_worker.native.weights.quantize import quantize

TENSOR_CORE_INSTRUCTIONS = ("mma.sync", "wgmma.mma_async", "tcgen05.mma")
OPERAND_TYPE = re.compile(r"mma[\w.:]*?[.:](bf16|f16|s8|i8|e4m3|f8f6f4)\b")
GLOBAL_ACCESS = re.compile(r"\b(?:ld|st)\.global|\bcp\.async\.(?:ca|cg|bulk)")


class AbsentDriver:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler(Card):
    """Takes a launch through all that Triton would do on a card, short of loading the code."""

    device = torch.device("cpu")
    multiprocessors = 132
    capture = None
    seconds = None

    def __init__(self, capability):
        triton.runtime.driver.set_active(AbsentDriver(capability))
        self.capability = capability
        self.launching = Launching(graphs=True, chained=capability >= 90)
        self.part = None
        self.reports = {}
        self._cache = KernelCache()

    def launch(self, kernel, grid, *arguments, **constants):
        def compile_only():
            options = launch_options(self.launching.chained)
            binary = kernel.run(*arguments, grid=grid, warmup=True, **constants, **options)
            self.reports[binary.hash] = describe(binary, constants) | {"part": self.part}

        try:
            compile_only()
        except Exception as error:
            self._cache.retry(kernel, error, compile_only)


def left_rows(constants):
    """The height of a product's left operand, which decides the instruction that it can use."""
    tile = constants.get("TILE")
    if tile is None:
        return constants.get("QUERIES")
    return tile.columns if tile.swapped else tile.rows


def eight_bit_format(constants):
    """The format of a product that must multiply codes, and otherwise None."""
    if "TILE" in constants and constants["CODING"].quantizes_inputs:
        return constants["CODING"].format
    return None


def spills_on_ada(ptx):
    """Whether Ampere's code would spill on sm_89. Assembling takes a sixth of a compilation."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        source.write(ptx)
        source.flush()
        options = ["--gpu-name=sm_89", "--fmad=false", "--regAllocOptLevel=2", "-v"]
        command = [triton.knobs.nvidia.ptxas.path, *options, source.name, "-o", os.devnull]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes stack frame", log)[1]) > 0


def describe(binary, constants):
    ptx = binary.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "kernel": binary.name,
        "form": {name: str(value) for name, value in constants.items() if name.isupper()},
        "left_rows": left_rows(constants),
        "shared_bytes": binary.metadata.shared,
        "scratch_bytes": binary.metadata.global_scratch_size,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "spills_on_ada": binary.metadata.target.arch == 80 and spills_on_ada(ptx),
        "tensor_cores": [name for name in TENSOR_CORE_INSTRUCTIONS if name in ptx],
        "eight_bit_format": eight_bit_format(constants),
        "operand_types": sorted(set(OPERAND_TYPE.findall(ptx))),
        "tma": "cp.async.bulk.tensor" in ptx,
        "loads_ahead": "cp.async" in ptx,
        "waits_first": 0 <= ptx.find("griddepcontrol.wait") < GLOBAL_ACCESS.search(ptx).start(),
    }


def empty(*size, dtype=torch.bfloat16):
    return torch.empty(size, dtype=dtype)


floats = functools.partial(empty, dtype=torch.float32)
ints = functools.partial(empty, dtype=torch.int32)


def quantized(card, scheme, *size):
    weights = quantize(LinearWeights(torch.ones(size, dtype=torch.bfloat16)), scheme)
    return Packing(card, torch.bfloat16).pack_matrix(weights)


def tiles_of(card, matrix, has_terms=False):
    case = ProductCase.of(matrix, Epilogue(), torch.bfloat16, torch.bfloat16)
    return tiles_for(card.capability, case._replace(has_terms=has_terms))


def products(card):
    """Every tile, with the epilogues in turn."""
    x = empty(64, 4096)
    plain = Matrix(empty(256, 4096), None)
    biased = Matrix(plain.weight, empty(256))
    terms = AdapterTerms(x, ints(64))
    variants = itertools.cycle(
        [
            (plain, Epilogue(scale=0.2), x, x),
            (plain, Epilogue.gated(Activation.SILU), x, None, terms),
            (plain, Epilogue(scale=0.5, softcap=30.0), floats(64, 256)),
            (plain, Epilogue.gated(Activation.GELU_TANH), x),
            (biased, Epilogue(is_gelu=True), x),
        ]
    )
    for tile in tiles_of(card, plain):
        variant = next(variants)
        if variant[-1] is terms and tile not in tiles_of(card, plain, has_terms=True):
            variant = (biased, Epilogue(), x)
        product(card, tile, x, *variant)


def in_turn(card, *schemes):
    """Every tile that these schemes may have, and every scheme, in as few pairs as will do."""
    x = empty(64, 512)
    matrices = [quantized(card, scheme, 16, 512) for scheme in schemes]
    tiles = tiles_of(card, matrices[0])
    for number in range(max(len(tiles), len(matrices))):
        matrix = matrices[number % len(matrices)]
        product(card, tiles[number % len(tiles)], x, matrix, Epilogue(), x, x)


def decoded_weights(card):
    in_turn(
        card,
        Scheme(WeightFormat.INT4, 64, has_zeros=True),
        Scheme(WeightFormat.INT8, is_weight_only=True),
        Scheme(WeightFormat.FP8, 128, is_weight_only=True),
        Scheme(WeightFormat.INT4, 128),
    )


def eight_bit_inputs(card):
    schemes = [Scheme(WeightFormat.INT8)]
    if card.has_fp8:
        schemes = [Scheme(WeightFormat.FP8, 128), *schemes]
    in_turn(card, *schemes)


def mixture_of_experts(card):
    x = empty(64, 2880)
    stack = Matrix(empty(32, 256, 2880), empty(32, 256))
    experts.route(card, floats(64, 512), Routing(512, 10), ints(1))
    choices = experts.route(card, floats(64, 32), Routing(32, 4), ints(1))
    groups = experts.group(card, choices.experts, 32)
    epilogue = Epilogue.gated(Activation.CLAMPED_SWISH)
    for tile in tiles_of(card, stack):
        experts.expert_product(card, tile, x, stack, epilogue, empty(256, 128), groups)
    experts.weighted_sum(card, empty(256, 2880), choices.weights)


def quantized_experts(card):
    x = empty(64, 2880)
    groups = experts.Groups(ints(2, 64), ints(2))
    for scheme in (Scheme(WeightFormat.MXFP4, 32), Scheme(WeightFormat.FP8, 128)):
        stack = quantized(card, scheme, 2, 16, 2880)
        tile = tiles_of(card, stack)[-1]
        experts.expert_product(card, tile, x, stack, Epilogue(), empty(64, 16), groups)


def attention(card, spec, heads, kv_heads, head_dim, dtype=torch.bfloat16, has_fp8_kv=False):
    layers = (LayerSpec(spec, MlpSpec(width=1)),)
    layout = Layout(ModelSpec(1, 1, heads, kv_heads, head_dim, 64, layers), dtype, 16, 64, 64, 1)
    layout = dataclasses.replace(layout, has_fp8_kv=has_fp8_kv)
    shape = attention_shape(layout, spec, SPLIT)
    cache = empty(2, kv_heads, 64, head_dim, dtype=layout.kv_dtype)
    qkv = empty(64, layout.spec.qkv_width, dtype=dtype)
    norms = HeadNorms(floats(head_dim), floats(head_dim), 1e-6)
    queries = rotate_and_cache(card, shape, qkv, norms, floats(64), ints(64), ints(64), cache)
    operands = Operands(queries, cache, 0, floats(heads) if spec.has_sinks else None, queries)
    walks = walk_tiles(card.capability, layout)
    for tiles in itertools.product(walks, split_tiles(card.capability, layout)):
        paged = PagedAttention(card, layout, SPLIT, AttentionTiles(*tiles))
        sections = Sections(layout, paged.cutting, 64)
        paged.attend(shape, operands, sections.unpack(ints(sections.most_words)).work[spec.window])


def llama_attention(card):
    attention(card, AttentionSpec(0.1, None), heads=32, kv_heads=8, head_dim=128)


def other_attention(card):
    """Gemma's heads, with all that any family adds to attention."""
    spec = AttentionSpec(0.1, None, window=4096, softcap=50.0, has_sinks=True)
    attention(card, spec, heads=16, kv_heads=8, head_dim=256)


def fp8_attention(card):
    attention(card, AttentionSpec(0.1, None), heads=32, kv_heads=8, head_dim=128, has_fp8_kv=True)


def encoder(card):
    x = empty(64, 768)
    encoding.embed(card, Embeddings(x, floats(1), floats(1)), ints(3, 64))
    encoding.layer_norm(card, x, LayerNorm(floats(768), floats(768)), 1e-12)
    encoding.attend(card, empty(64, 3 * 768), 12, ints(1, 3))


def float32(card):
    x = floats(64, 4096)
    matrix = Matrix(floats(256, 4096), None)
    product(card, FLOAT32_TILE, x, matrix, Epilogue(), x)
    attention(card, AttentionSpec(0.1, None), heads=8, kv_heads=2, head_dim=128, dtype=x.dtype)
    encoding.attend(card, floats(64, 3 * 768), 12, ints(1, 3))


def rows(card):
    x = empty(64, 4096)
    table = quantized(card, Scheme(WeightFormat.INT8), 16, 4096)
    rowwise.look_up(card, table, ints(64), x.dtype, 2.0, ints(64))
    rowwise.rms_norm(card, x, floats(4096), 1e-6, x)
    apply_epilogue(card, x, None, Epilogue(), x, x)


def recurrence(card):
    """Qwen3.5's heads."""
    net = DeltaNetSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128)
    layer = DeltaNet(net, 0, floats(4, net.channels), floats(32), floats(32), floats(128))
    qkvz = empty(64, net.channels + net.value_width)
    result = delta_net.delta_net(card, qkvz, empty(64, 64), layer, ints(256), floats(2, 64), 1e-6)
    rowwise.gate(card, result, empty(64, 1))


def sampler(card):
    Sampler(card, floats(1, 128256)).stage.rehearse()


PARTS = (
    products,
    decoded_weights,
    eight_bit_inputs,
    mixture_of_experts,
    quantized_experts,
    llama_attention,
    other_attention,
    fp8_attention,
    encoder,
    float32,
    rows,
    recurrence,
    sampler,
)


def main(capability, *chosen_parts):
    card = Compiler(int(capability))
    for part in PARTS:
        if not chosen_parts or part.__name__ in chosen_parts:
            card.part = part.__name__
            part(card)
    modules = [module for name, module in sys.modules.items() if ".backends.cuda." in name]
    names = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    report = {
        "triton": triton.__version__,
        "defined": sorted(names),
        "compiled": list(card.reports.values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
