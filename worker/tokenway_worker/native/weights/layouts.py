"""The layouts in which checkpoints store a quantized matrix, each read into a kernel format.

A module's own tensors say whether it is quantized and in how many bits, so the lists of targets
and of ignored modules in a config are never needed. Words are little-endian, as safetensors' are.
"""

import torch
from torch import Tensor

from tokenway.errors import ConfigError
from tokenway_worker.native.weights.formats import GROUP_MULTIPLE, INT4_MIDDLE, WeightFormat
from tokenway_worker.native.weights.linear import LinearWeights, unpack_nibbles
from tokenway_worker.native.weights.quantization import Method, Quantization, Scheme
from tokenway_worker.native.weights.sources import FLOAT_DTYPES, Weights, require_shape

_CODES = ("qweight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv")  # Both multiply, whatever the second's name says.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "activation_scale")
_BYTE_FORMATS = {torch.int8: WeightFormat.INT8, torch.float8_e4m3fn: WeightFormat.FP8}
_INT8_MIDDLE = 128
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word AWQ keeps each of eight adjacent outputs."""


def is_quantized(weights: Weights, module: str) -> bool:
    return any(f"{module}.{name}" in weights for name in (*_CODES, *_SCALES))


def read_quantized(
    weights: Weights, module: str, shape: tuple[int, ...], quantization: Quantization
) -> LinearWeights:
    """The matrix of a module that `is_quantized`, without its bias."""
    stored = _StoredModule(weights, module, shape, quantization)
    if stored.inputs % GROUP_MULTIPLE:
        raise stored.unsupported(f"{stored.inputs} inputs, which {GROUP_MULTIPLE} does not divide")
    if quantization.method is Method.GPTQ:
        matrix = _read_gptq(stored)
    elif quantization.method is Method.AWQ:
        matrix = _read_awq(stored)
    elif stored.has("weight_packed"):
        matrix = _read_packed(stored)
    else:
        matrix = _read_bytes(stored)
    # A scale that is fixed in advance would only be coarser than one that is taken from each row.
    for name in _ACTIVATION_SCALES:
        if stored.has(name):
            stored.take_any(name)
    return matrix


def read_mxfp4(weights: Weights, name: str, shape: tuple[int, ...]) -> LinearWeights:
    """A stack of gpt-oss's experts."""
    *rows, inputs = shape
    blocks = weights.take_any(f"{name}_blocks")
    exponents = weights.take_any(f"{name}_scales")
    require_shape(f"{name}_blocks", blocks, (*rows, inputs // GROUP_MULTIPLE, 16))
    require_shape(f"{name}_scales", exponents, (*rows, inputs // GROUP_MULTIPLE))
    if {blocks.dtype, exponents.dtype} != {torch.uint8} or inputs % GROUP_MULTIPLE:
        raise ConfigError(f"the tensors of {name} are not MXFP4's bytes for groups of 32 inputs")
    scales = _finite(f"{name}_scales", exponents.view(torch.float8_e8m0fnu).bfloat16())
    return LinearWeights(
        data=blocks.flatten(-2),
        format=WeightFormat.MXFP4,
        scales=scales,
        group_size=GROUP_MULTIPLE,
        is_weight_only=True,
    )


class _StoredModule:
    """The tensors of one module, each checked as it is taken."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, ...], quantization: Quantization
    ) -> None:
        self._weights = weights
        self._name = name
        self.shape = shape
        self.outputs = shape[-2]
        self.inputs = shape[-1]
        self.quantization = quantization

    def has(self, name: str) -> bool:
        return f"{self._name}.{name}" in self._weights

    def take_any(self, name: str) -> Tensor:
        return self._weights.take_any(f"{self._name}.{name}")

    def require_shape(self, name: str, tensor: Tensor, *shape: int) -> None:
        require_shape(f"{self._name}.{name}", tensor, shape)

    def take_words(self, name: str) -> Tensor:
        words = self.take_any(name)
        if words.dtype is not torch.int32 or words.ndim != len(self.shape):
            raise self.unsupported(f"a {name} of {words.dtype} in {words.ndim} dimensions")
        return words

    def take_scales(self, name: str) -> Tensor:
        scales = self.take_any(name)
        if scales.dtype not in FLOAT_DTYPES:
            raise self.unsupported(f"scales of {scales.dtype}")
        return _finite(f"{self._name}.{name}", scales)

    def integer_format(self, words: int) -> WeightFormat:
        """The format of codes that fill so many words a row."""
        bits = 32 * words / self.inputs
        if bits not in (4, 8):
            raise self.unsupported(f"{bits:g} bits a weight, by the sizes in config.json")
        return WeightFormat.INT4 if bits == 4 else WeightFormat.INT8

    def matrix(
        self, format: WeightFormat, data: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> LinearWeights:
        """The module's matrix, if the config allows it. Scales and zeros are [output, group]."""
        schemes = self._schemes(format, groups=scales.shape[-1])
        if zeros is None and all(scheme.has_zeros for scheme in schemes):
            raise self.unsupported("no zero points, though config.json says it is asymmetric")
        if zeros is not None and not any(scheme.has_zeros for scheme in schemes):
            if (zeros != INT4_MIDDLE).any():
                raise self.unsupported("zero points, though config.json says it is symmetric")
            zeros = None
        group_size = min(schemes[0].group_size or self.inputs, self.inputs)
        is_weight_only = any(scheme.is_weight_only for scheme in schemes)
        return LinearWeights(
            data=data,
            format=format,
            scales=scales,
            zeros=zeros,
            group_size=group_size,
            is_weight_only=is_weight_only,
        )

    def unsupported(self, what: str) -> ConfigError:
        return ConfigError(f"the quantized module {self._name} cannot be read: it has {what}")

    def _schemes(self, format: WeightFormat, groups: int) -> list[Scheme]:
        """The config's schemes that give this format and this number of groups."""
        fitting = [
            scheme
            for scheme in self.quantization.schemes
            if scheme.format is format
            and groups == _ceil_divide(self.inputs, scheme.group_size or self.inputs)
        ]
        if not fitting:
            raise self.unsupported(f"{format.value} in {groups} groups, unlike config.json")
        if groups > 1 and len({scheme.group_size for scheme in fitting}) > 1:
            raise self.unsupported(f"{groups} groups, which config.json gives several sizes")
        return fitting


def _read_bytes(stored: _StoredModule) -> LinearWeights:
    """A byte for each weight: the `fp8` method, and compressed-tensors' FP8 and int8."""
    data = stored.take_any("weight")
    stored.require_shape("weight", data, *stored.shape)
    if data.dtype not in _BYTE_FORMATS:
        raise stored.unsupported(f"scales beside weights of {data.dtype}")
    _refuse_zeros(stored)
    return stored.matrix(_BYTE_FORMATS[data.dtype], data, _scales_by_output(stored))


def _read_packed(stored: _StoredModule) -> LinearWeights:
    """compressed-tensors' `pack-quantized`: words of [output, input], offset to be unsigned."""
    words = stored.take_words("weight_packed")
    stored.require_shape("weight_packed", words, *stored.shape[:-1], words.shape[-1])
    format = stored.integer_format(words.shape[-1])
    if stored.has("weight_shape"):
        stored.take_any("weight_shape")
    scales = _scales_by_output(stored)
    data = words.view(torch.uint8)
    if format is WeightFormat.INT8:
        _refuse_zeros(stored)
        return stored.matrix(format, _signed(data), scales)
    if not stored.has("weight_zero_point"):
        return stored.matrix(format, data, scales)
    packed = stored.take_words("weight_zero_point")
    shape = (*stored.shape[:-2], _ceil_divide(stored.outputs, 8), scales.shape[-1])
    stored.require_shape("weight_zero_point", packed, *shape)
    zeros = unpack_nibbles(_bytes(packed.mT))[..., : stored.outputs].mT
    return stored.matrix(format, data, scales, zeros)


def _read_gptq(stored: _StoredModule) -> LinearWeights:
    """Words of [input, output], each with adjacent inputs. A word of zeros has adjacent outputs."""
    words = stored.take_words("qweight")
    stored.require_shape("qweight", words, len(words), stored.outputs)
    format = stored.integer_format(len(words))
    scales = _scales_by_group(stored)
    packed = stored.take_words("qzeros")
    per_word = 4 * format.codes_per_element
    stored.require_shape("qzeros", packed, scales.shape[1], stored.outputs // per_word)
    data = _bytes(words.T)
    offset = _zero_offset(stored, format, packed)
    if format is WeightFormat.INT4:
        # The offset was subtracted from whole words, so a zero of 0 has borrowed from the next.
        zeros = unpack_nibbles(_bytes(packed + offset * _ONE_IN_EACH_NIBBLE))
        matrix = stored.matrix(format, data, scales, zeros.T)
    elif bool((_bytes(packed) + offset == _INT8_MIDDLE).all()):
        matrix = stored.matrix(format, _signed(data), scales)
    else:
        raise stored.unsupported("zero points for 8-bit weights")
    if stored.has("g_idx"):
        in_order = torch.arange(stored.inputs) // matrix.group_size
        if not torch.equal(stored.take_any("g_idx").long(), in_order):
            raise stored.unsupported("groups in activation order (g_idx)")
    return matrix


def _zero_offset(stored: _StoredModule, format: WeightFormat, packed: Tensor) -> int:
    """Qwen3.5's symmetric checkpoints store their zeros without the offset, and do not say so."""
    middles = INT4_MIDDLE * 0x11 if format is WeightFormat.INT4 else _INT8_MIDDLE
    is_symmetric = not any(scheme.has_zeros for scheme in stored.quantization.schemes)
    if is_symmetric and (_bytes(packed) == middles).all():
        return 0
    return stored.quantization.zero_offset


def _read_awq(stored: _StoredModule) -> LinearWeights:
    """Words of [input, output], each with adjacent outputs in a shuffled order."""

    def take(name: str, rows: int) -> Tensor:
        words = stored.take_words(name)
        stored.require_shape(name, words, rows, stored.outputs // 8)
        return words

    scales = _scales_by_group(stored)
    data = _awq_codes(take("qweight", stored.inputs))
    zeros = unpack_nibbles(_bytes(take("qzeros", scales.shape[1]))).unflatten(1, (-1, 8))
    return stored.matrix(WeightFormat.INT4, data, scales, zeros[..., _AWQ_NIBBLES].flatten(1).T)


def _awq_codes(words: Tensor) -> Tensor:
    """Bytes of [output, pair of inputs]. It moves whole words, since single codes take minutes."""
    even, odd = words[0::2].T.contiguous(), words[1::2].T.contiguous()
    low = 0x0F0F0F0F
    pairs = ((even & low) | (odd & low) << 4, (even >> 4) & low | odd & ~low)
    codes = torch.empty(len(even), 8, even.shape[1], dtype=torch.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = pairs[nibble % 2] >> 8 * (nibble // 2)
    return codes.flatten(0, 1)


def _scales_by_group(stored: _StoredModule) -> Tensor:
    """[output, group], from GPTQ's and AWQ's [group, output]."""
    scales: Tensor = torch.atleast_2d(stored.take_scales("scales"))
    stored.require_shape("scales", scales, len(scales), stored.outputs)
    return scales.T


def _scales_by_output(stored: _StoredModule) -> Tensor:
    """[output, group], from a scale for the whole tensor, or for each output, group or block."""
    name = "weight_scale_inv" if stored.has("weight_scale_inv") else "weight_scale"
    scales = stored.take_scales(name)
    rows = stored.shape[:-1]
    if scales.numel() == 1:
        return scales.reshape(1).repeat(*rows, 1)
    if tuple(scales.shape) == rows:
        return scales[..., None]
    if tuple(scales.shape[:-1]) == rows:
        return scales
    block_rows = stored.quantization.block_rows
    blocks = _ceil_divide(stored.outputs, block_rows)
    stored.require_shape(name, scales, *rows[:-1], blocks, scales.shape[-1])
    return scales[..., torch.arange(stored.outputs) // block_rows, :]


def _refuse_zeros(stored: _StoredModule) -> None:
    """Refuse zero points, unless all are 0: early compressed-tensors stored those as well."""
    if stored.has("weight_zero_point") and stored.take_any("weight_zero_point").float().any():
        raise stored.unsupported("zero points for 8-bit weights")


def _finite(name: str, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise ConfigError(f"the tensor {name} is damaged: it has scales that are not finite")
    return scales


def _bytes(words: Tensor) -> Tensor:
    """The words as bytes, which makes the last dimension four times as long."""
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _signed(codes: Tensor) -> Tensor:
    return (codes ^ _INT8_MIDDLE).view(torch.int8)


def _ceil_divide(count: int, size: int) -> int:
    return -(-count // size)
