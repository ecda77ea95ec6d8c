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

from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL

LINE = 64
SCALES_BYTES, GROUP_BYTES, GROUP_TERMS = 4 * PANEL, 3 * LINE, 4
STAND_IN, STAND_IN_BITS = 2.0**-15, 0x38003800
# A 32-bit word holds two weights. Rotated by these amounts, the spare bits of three words
# together cover the kept bits of one.
SPARE_BITS, KEPT_BITS, ROTATIONS = 0x78007800, 0x87FF87FF, (4, 8, 12)

_SIZE, _EXPONENT, _EXPONENT_ONE = 0x7FFF, 0x7F80, 0x0080


def header_bytes(depth: int) -> int:
    """The scales, a count, and room for one exception in 512 weights: an index and a float32."""
    return SCALES_BYTES + (8 * (1 + depth * PANEL // 512) + LINE - 1) // LINE * LINE


def encode(pairs: NDArray[np.uint32]) -> NDArray[np.uint8] | None:
    """Panels from [panel][step][column], or None if one of them has too many exceptions."""
    count, depth = len(pairs), 2 * pairs.shape[1]
    weights = pairs.view(np.uint16)
    sizes = weights & _SIZE
    largest = sizes.max(axis=1).reshape(count, 1, PANEL, 2).max(axis=3).repeat(2, axis=2)
    scales = largest & _EXPONENT
    lowest = scales.astype(np.int16) - 15 * _EXPONENT_ONE
    # A column of zeros has the scale 0, and needs no exceptions.
    floors = np.where(largest, lowest.clip(_EXPONENT_ONE), 0).view(np.uint16)
    found = np.flatnonzero(sizes < floors)
    owners, indices = np.divmod(found, depth * PANEL)
    lengths = np.bincount(owners, minlength=count)
    groups_at = header_bytes(depth)
    panels = np.zeros((count, groups_at + depth // GROUP_TERMS * GROUP_BYTES), np.uint8)
    lists = panels[:, SCALES_BYTES:groups_at].view(np.uint32).reshape(count, -1, 2)
    if lengths.max() >= lists.shape[1]:
        return None
    panels[:, :SCALES_BYTES].view(np.uint32)[:] = _as_float32(scales[:, 0, ::2])
    ranks = 1 + np.arange(len(found)) - np.searchsorted(owners, owners)
    lists[:, 0, 0] = lengths
    lists[owners, ranks, 0] = indices
    lists[owners, ranks, 1] = _as_float32(weights.flat[found])
    codes = weights - lowest.view(np.uint16)
    codes.flat[found] = 0
    vectors = codes.view(np.uint32).reshape(count, -1, 4, LANES)
    groups = panels[:, groups_at:].view(np.uint32).reshape(count, -1, 3, LANES)
    fourth = vectors[:, :, 3].copy()
    for host, amount in enumerate(ROTATIONS):
        part = (fourth >> amount | fourth << 32 - amount) & SPARE_BITS
        np.bitwise_or(vectors[:, :, host], part, out=groups[:, :, host])
    return panels


def _as_float32(bits: NDArray[np.uint16]) -> NDArray[np.uint32]:
    return np.left_shift(bits, 16, dtype=np.uint32)
