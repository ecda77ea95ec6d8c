"""Compiles, without a GPU, every kernel variant that an 8B-shaped layer launches in bfloat16."""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenway_worker.native.backends.cuda import launch

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
compiled = {}


def compile_instead(kernel, _grid, *arguments, **constants):
    options = {
        name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants
    }
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = (
            TYPES[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_tensor or (
            type(value) is int and value % 16 == 0 and not parameter.do_not_specialize
        ):
            aligned[(index,)] = [["tt.divisibility", 16]]
    for capability in (80, 90):
        key = repr((kernel.__name__, signature, constants, capability))
        if key not in compiled:
            source, target = (
                ASTSource(kernel, signature, constants, aligned),
                GPUTarget("cuda", capability, 32),
            )
            binary = triton.compile(source, target, options | {"enable_fp_fusion": False})
            assert binary.asm["cubin"]
            compiled[key] = {
                "kernel": kernel.__name__,
                "capability": capability,
                "shared": binary.metadata.shared,
                "mma": [name for name in ("wgmma", "mma.sync") if name in binary.asm["ptx"]],
            }


def main():
    launch.launch, launch.is_interpreted = compile_instead, lambda: True
    from tokenway_worker.native.backends.cuda.backend import CudaBackend
    from tokenway_worker.native.backends.interface import Layout
    from tokenway_worker.native.models.architecture import Architecture, Rope
    from tokenway_worker.native.models.decoder import Transformer
    from tokenway_worker.native.runner.batch import Batch
    from tokenway_worker.native.sampling.request import sample_batch
    from tokenway_worker.native.scheduling.sequence import Sequence
    from tokenway_worker.native.startup.self_check import varied_requests
    from tokenway_worker.native.weights.sources import RandomWeights

    class Unwritten(RandomWeights):
        def take(self, name, *shape):
            return torch.empty(shape, dtype=torch.bfloat16)

    features = {"qk_norm": True, "qkv_bias": True, "tied_embeddings": True}
    shape = Architecture(16400, 4096, 14336, 1, 32, 8, 128, 1e-5, Rope(5e5), 1024, **features)
    backend = CudaBackend(Layout(shape, torch.bfloat16, 16, 1024, 1024, 4), graphs=False)
    backend.prepare(Transformer(shape, Unwritten(), backend), 64)
    sequence = Sequence(0, [0] * 1024, 1024)
    sequence.blocks.extend(range(64))
    for rows in (4, 400):
        backend.forward(Batch.of([(sequence, 0, rows)]))
    logits = backend.logits(np.arange(4, dtype=np.int32))
    backend.sample(logits, sample_batch(varied_requests(4), shape.vocab_size))
    modules = [module for name, module in sys.modules.items() if ".backends.cuda." in name]
    defined = [name for module in modules for name in vars(module) if name.endswith("_kernel")]
    print(json.dumps({"defined": defined, "compiled": list(compiled.values())}))


if __name__ == "__main__":
    main()
