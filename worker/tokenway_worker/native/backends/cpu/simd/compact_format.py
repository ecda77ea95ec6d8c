"""bfloat16 weights in 12 bits each, without loss. A decode step is bound by the bytes it reads.

Nearly all weights of a column lie within 16 powers of two of its largest. Divided by the column's
scale, a power of two, they lie between 2^-15 and 2, where the four high bits of the exponent are
always the same. The other weights, about one in 10,000, are exceptions: 2^-15 stands in for them,
and a list holds their values.

A panel is [scales][exceptions][groups]. A group holds four vectors in the room of three: the
fourth is spread over the exponent bits that the others do not need.
"""

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu.simd.target import CACHE_LINE, LANES, PANEL

SCALES_BYTES = 4 * PANEL
GROUP_BYTES = 3 * CACHE_LINE
GROUP_TERMS = 4
PLACEHOLDER = 2.0**-15

# A 32-bit word holds two weights, so each of these masks holds one pattern twice.
PLACEHOLDER_BITS = 0x38003800
SPARE_BITS = 0x78007800
KEPT_BITS = 0x87FF87FF
ROTATIONS = (4, 8, 12)
"""Rotated by these amounts, the spare bits of three words together cover the kept bits of one."""

_MAGNITUDE = 0x7FFF
_EXPONENT = 0x7F80
_EXPONENT_ONE = 0x0080


def header_bytes(depth: int) -> int:
    """The scales, a count, and room for one exception in 512 weights: an index and a float32."""
    exceptions = 8 * (1 + depth * PANEL // 512)
    return SCALES_BYTES + (exceptions + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


def panel_bytes(depth: int) -> int:
    return header_bytes(depth) + depth // GROUP_TERMS * GROUP_BYTES


def encode(pairs: NDArray[np.uint32], panels: NDArray[np.uint8]) -> bool:
    """Fill zeroed panels from [panel][step][column]. False if one has too many exceptions."""
    count = len(pairs)
    depth = 2 * pairs.shape[1]
    weights = pairs.view(np.uint16)
    magnitudes = weights & _MAGNITUDE
    largest = magnitudes.max(axis=1).reshape(count, 1, PANEL, 2).max(axis=3).repeat(2, axis=2)
    scales = largest & _EXPONENT
    lowest = scales.astype(np.int16) - 15 * _EXPONENT_ONE
    # A column of zeros has the scale 0, and needs no exceptions.
    floors = np.where(largest, lowest.clip(_EXPONENT_ONE), 0).view(np.uint16)
    exceptions = np.flatnonzero(magnitudes < floors)
    if not _list_exceptions(weights, exceptions, panels[:, SCALES_BYTES : header_bytes(depth)]):
        return False
    panels[:, :SCALES_BYTES].view(np.uint32)[:] = _as_float32(scales[:, 0, ::2])
    codes = weights - lowest.view(np.uint16)
    codes.flat[exceptions] = 0
    _write_groups(codes, panels[:, header_bytes(depth) :])
    return True


def _list_exceptions(
    weights: NDArray[np.uint16], exceptions: NDArray[np.intp], room: NDArray[np.uint8]
) -> bool:
    lists = room.view(np.uint32).reshape(len(room), -1, 2)
    owners, indices = np.divmod(exceptions, weights[0].size)
    lengths = np.bincount(owners, minlength=len(lists))
    if lengths.max() >= lists.shape[1]:
        return False
    ranks = 1 + np.arange(len(exceptions)) - np.searchsorted(owners, owners)
    lists[:, 0, 0] = lengths
    lists[owners, ranks, 0] = indices
    lists[owners, ranks, 1] = _as_float32(weights.flat[exceptions])
    return True


def _write_groups(codes: NDArray[np.uint16], room: NDArray[np.uint8]) -> None:
    vectors = codes.view(np.uint32).reshape(len(room), -1, 4, LANES)
    groups = room.view(np.uint32).reshape(len(room), -1, 3, LANES)
    fourth = vectors[:, :, 3].copy()
    for line, amount in enumerate(ROTATIONS):
        part = (fourth >> amount | fourth << 32 - amount) & SPARE_BITS
        np.bitwise_or(vectors[:, :, line], part, out=groups[:, :, line])


def _as_float32(bits: NDArray[np.uint16]) -> NDArray[np.uint32]:
    return np.left_shift(bits, 16, dtype=np.uint32)
