"""Each layout, from its makers' writer, gives the very weights that their library decodes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import checkpoints, quantized
from tests.support.stepping import last_logits, load_backend, random_ids
from tokenway.errors import ConfigError
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.weights.formats import WeightFormat
from tokenway_worker.native.weights.matrices import MatrixSource
from tokenway_worker.native.weights.sources import SafetensorsWeights

FIXTURES = Path(__file__).with_name("fixtures")
DOWN = "model.layers.0.mlp.down_proj"
TOKENS = [3, 14, 15, 9, 26, 5, 31]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
FAMILIES = {
    "Llama": {},
    "Phi3": {"pad_token_id": None},
    "Qwen3Moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


def group(*targets, **weights):
    return {"targets": list(targets or ["Linear"]), "weights": weights}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8_BLOCKS = {"type": "float", "strategy": "block", "block_structure": [48, 96]}
PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8")
COMPRESSED = {name: ("Llama", {name: ["Linear"]}, ["lm_head"]) for name in PRESETS} | {
    "short blocks": ("Llama", {"all": group(**FP8_BLOCKS)}, ["lm_head"]),
    "4 bits by output": ("Llama", {"all": group(num_bits=4, strategy="channel")}, ["lm_head"]),
    "head and table": ("Llama", {"all": group("Linear", "Embedding", **INT4)}, []),
    "an ignored projection": ("Llama", {"W4A16": ["Linear"]}, ["lm_head", "re:.*k_proj"]),
    "mixed": (
        "Llama",
        {
            "queries": group("re:.*q_proj", **INT4, symmetric=False),
            "keys and values": group("re:.*[kv]_proj", **INT4 | {"group_size": 64}),
            "gate": group("re:.*gate_proj", type="float", strategy="tensor"),
            "up": group("re:.*up_proj", **FP8_BLOCKS),
            "down": group("re:.*down_proj", strategy="channel"),
        },
        [],
    ),
    "fused on disk": ("Phi3", {"FP8": ["Linear"]}, ["lm_head"]),
    "experts": ("Qwen3Moe", {"W4A16_ASYM": ["Linear"]}, ["lm_head", r"re:.*mlp\.gate$"]),
    "experts and router": ("Qwen3Moe", {"FP8_BLOCK": ["Linear"]}, ["lm_head"]),
}


def matrices_of(folder):
    spec = read_spec(read_model_config(folder, {}))
    return MatrixSource(SafetensorsWeights(folder, lambda *_: None), spec.quantization)


def logits_of(folder, tokens=TOKENS):
    return last_logits(load_backend(folder, "reference", max_length=64), tokens, len(tokens))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        family: checkpoints.build(tmp_path_factory.mktemp(family), family, **SIZES | settings)
        for family, settings in FAMILIES.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(sources, tmp_path, case):
    family, groups, ignore = COMPRESSED[case]
    folder = tmp_path / "model"
    decompressed = quantized.compress(sources[family], folder, groups, ignore)
    expected = load_file(decompressed / "model.safetensors")
    stored = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in stored if "weight_scale" in name]
    assert len(modules) >= 4
    matrices = matrices_of(folder)
    for module in modules:
        values = expected[f"{module}.weight"]
        matrix = matrices.take(module, tuple(values.shape))
        assert matrix.format is not WeightFormat.FLOAT
        assert torch.equal(matrix.dequantized(), values), module
    assert torch.equal(logits_of(folder), logits_of(decompressed))


@pytest.mark.parametrize(
    "case", sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
)
def test_auto_rounds_gptq_awq_and_fp8(tmp_path, case):
    matrices = matrices_of(FIXTURES / case)
    expected = json.loads((FIXTURES / case / "dequantized.json").read_text())
    assert len(expected) >= 6
    stored = load_file(FIXTURES / case / "model.safetensors")
    as_floats = {name: None for name in stored if name.rpartition(".")[0] in expected}
    for module, entry in expected.items():
        matrix = matrices.take(module, tuple(entry["shape"]), has_bias=f"{module}.bias" in stored)
        assert quantized.digest(matrix.dequantized(torch.float16)) == entry["digest"], module
        as_floats[f"{module}.weight"] = matrix.dequantized().contiguous()
        if matrix.bias is not None and matrix.bias.any():
            as_floats[f"{module}.bias"] = matrix.bias
    floats = quantized.edit(shutil.copytree(FIXTURES / case, tmp_path / "floats"), as_floats)
    assert torch.equal(logits_of(FIXTURES / case), logits_of(floats))


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """No writer runs on a CPU, but any bytes with moderate scales are valid."""
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
    folder = tmp_path_factory.mktemp("mxfp4")
    checkpoints.build(folder, "GptOss", head_dim=16, num_hidden_layers=1, **sizes)
    tensors = {}
    for name, outputs, inputs in (("gate_up_proj", 192, 64), ("down_proj", 64, 96)):
        name = f"model.layers.0.mlp.experts.{name}"
        groups = (3, outputs, inputs // 32)
        tensors[name] = None
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 125, groups, dtype=torch.uint8)
    return quantized.edit(folder, tensors, quant_method="mxfp4", modules_to_not_convert=["lm_head"])


def test_mxfp4_gives_the_weights_that_transformers_decodes(mxfp4):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = load_file(mxfp4 / "model.safetensors")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    expected = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    stack = matrices_of(mxfp4).take_transposed_stack(name, (3, 192, 64))
    assert torch.equal(stack.dequantized(), expected.mT.float())


@pytest.mark.slow
def test_mxfp4_gives_transformers_logits(mxfp4):
    import transformers

    # Unless it is told to dequantize, transformers downloads a kernel.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        mxfp4,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        dtype=torch.float32,
        attn_implementation="eager",
    )
    tokens = random_ids(30)
    expected = model.float()(torch.tensor([tokens])).logits[0].detach()
    torch.testing.assert_close(logits_of(mxfp4, tokens), expected, atol=1e-4, rtol=1e-4)


def test_the_second_gptq_format_stores_zeros_without_an_offset(tmp_path):
    folder = shutil.copytree(FIXTURES / "gptq", tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    zeros = {name: words + 0x11111111 for name, words in stored.items() if "qzeros" in name}
    quantized.edit(folder, zeros, checkpoint_format="gptq_v2")
    assert torch.equal(logits_of(folder), logits_of(FIXTURES / "gptq"))


@pytest.mark.parametrize(("case", "ones"), [("gptq", 0x11111111), ("gptq-8-bit", 0x01010101)])
def test_symmetric_gptq_may_store_its_zeros_without_the_offset_and_not_say_so(tmp_path, case, ones):
    folder = shutil.copytree(FIXTURES / case, tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    quantized.edit(folder, {name: each + ones for name, each in stored.items() if "qzeros" in name})
    assert torch.equal(logits_of(folder), logits_of(FIXTURES / case))


def test_a_gptq_zero_of_0_has_borrowed_from_the_next_one(tmp_path):
    """GPTQModel subtracts the offset from a whole word of zeros at once."""
    folder = shutil.copytree(FIXTURES / "gptq", tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    words = torch.full_like(stored[f"{DOWN}.qzeros"], 0x56780987)
    quantized.edit(folder, {f"{DOWN}.qzeros": words - 0x11111111}, sym=False)
    rows, outputs = stored[f"{DOWN}.qweight"].shape
    matrix = matrices_of(folder).take(DOWN, (outputs, 8 * rows))
    assert matrix.zeros[:8, 0].tolist() == [7, 8, 9, 0, 8, 7, 6, 5]


def test_the_fp8_method_with_one_scale_for_a_tensor(tmp_path):
    """Its writer, AutoFP8, is archived. Blocks that all have one scale mean the same."""
    stored = load_file(FIXTURES / "fp8-block/model.safetensors")
    by_block = {}
    by_tensor = {}
    for name in [name for name in stored if name.endswith("_scale_inv")]:
        by_block[name] = stored[name].max().expand(stored[name].shape).contiguous()
        by_tensor[name] = None
        by_tensor[name.removesuffix("_inv")] = stored[name].max()
        by_tensor[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.1)
    blocks = quantized.edit(shutil.copytree(FIXTURES / "fp8-block", tmp_path / "a"), by_block)
    tensors = shutil.copytree(FIXTURES / "fp8-block", tmp_path / "b")
    quantized.edit(tensors, by_tensor, weight_block_size=None, activation_scheme="static")
    assert torch.equal(logits_of(tensors), logits_of(blocks))


@pytest.mark.parametrize(
    ("case", "name", "damage", "message"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "activation order"),
        ("gptq", "qzeros", lambda words: words + 1, "says it is symmetric"),
        ("gptq", "qzeros", lambda words: None, f"lacks the tensor {DOWN}.qzeros"),
        ("gptq", "qweight", lambda words: words[:9], "3 bits a weight"),
        ("gptq", "qweight", lambda words: words.long(), "qweight of torch.int64"),
        ("gptq", "scales", lambda scales: scales[:1], "qzeros has shape"),
        ("gptq", "scales", lambda scales: scales / 0, "not finite"),
        ("gptq-8-bit", "qzeros", lambda words: words - 1, "zero points for 8-bit"),
        ("awq", "qweight", lambda words: words.T.contiguous(), "qweight has shape"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales[:1], "weight_scale_inv has shape"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales[:, :2], "unlike config.json"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales.byte(), "scales of torch.uint8"),
        ("fp8-block", "weight_scale_inv", lambda scales: None, "has no scales"),
        ("fp8-block", "weight", lambda codes: codes.float(), "weights of torch.float32"),
        ("fp8-block", "weight", lambda codes: codes.view(torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(tmp_path, case, name, damage, message):
    folder = shutil.copytree(FIXTURES / case, tmp_path / "model")
    tensor = load_file(folder / "model.safetensors")[f"{DOWN}.{name}"]
    quantized.edit(folder, {f"{DOWN}.{name}": damage(tensor)})
    with pytest.raises(ConfigError, match=message):
        logits_of(folder)


def test_quantized_tensors_without_their_config_are_refused(tmp_path):
    changes = {"quantization_config": None}
    folder = checkpoints.copy(FIXTURES / "awq", tmp_path / "model", config=changes)
    with pytest.raises(ConfigError, match="has no quantization_config"):
        logits_of(folder)
