"""The arguments of a layer's attention, and the keys, values and queries that a step brings."""

from typing import NamedTuple

from tokenway_worker.native.backends.cpu.kernels.attention import kv_pool
from tokenway_worker.native.backends.cpu.kernels.rowwise import inverse_rms
from tokenway_worker.native.backends.cpu.kernels.step import Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import commit
from tokenway_worker.native.backends.cpu.simd.compiler import inlined, kernel, operation
from tokenway_worker.native.backends.cpu.simd.elements import (
    element_bytes,
    step_depth,
    write_element,
)
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element
from tokenway_worker.native.backends.cpu.simd.target import LANES, PAGE, TILE_COLUMNS
from tokenway_worker.native.backends.cpu.simd.tiles import (
    Rows,
    packed_index,
    prefetch_rows,
    row_address,
)
from tokenway_worker.native.backends.cpu.simd.vectors import load, read, splat, store


class HeadNorm(NamedTuple):
    weight: int
    """An address, or 0 for no norm."""
    width: int
    """The values that are normalised together: one head's, or all heads'."""
    epsilon: float


class Layer(NamedTuple):
    qkv: Rows
    target: Rows
    heads: int
    kv_heads: int
    head_dim: int
    pool: kv_pool.Pool
    rope: int
    q_norm: HeadNorm
    k_norm: HeadNorm
    scale: float
    softcap: float
    """0 for none."""
    window: int
    """At least the longest sequence for none."""
    sinks: int
    """An address, or 0 for none."""
    score_stride: int
    """The bytes of one query's scores."""


@kernel
def rotate(layer: Layer, norm: HeadNorm, heads: int, head: int, position: int, target: int) -> None:
    """Normalise one of the heads at `heads` if there is a norm, and apply RoPE.

    Up to a vector is spilled beyond the head's end.
    """
    half = layer.head_dim // 2
    column = head * layer.head_dim
    source = heads + 4 * column
    angles = layer.rope + 4 * position * layer.head_dim
    factor = splat(1)
    weight = norm.weight
    if weight:
        within = column % norm.width
        factor = inverse_rms(source - 4 * within, norm.width, norm.epsilon)
        weight += 4 * within
    # The second half goes last, and overwrites what the first spilled.
    for own, other, sign in ((0, half, -1), (half, 0, 1)):
        for at in range(0, half, LANES):
            x = load(source, own + at)
            partner = load(source, other + at)
            if weight:
                x = x * factor * load(weight, own + at)
                partner = partner * factor * load(weight, other + at)
            turned = partner * splat(sign) * load(angles, half + at)
            store(target, own + at, x * load(angles, at) + turned)


@operation
def write_cache(element: Element, layer: Layer, step: Step, task: Task) -> bool:
    """Put one row's keys and values into the pool."""
    if not commit(task.lease):
        return False
    row = task.item
    pool = layer.pool
    head_dim = layer.head_dim
    position = int(step.positions[row])
    page, slot = divmod(position, PAGE)
    table = kv_pool.block_table(pool, step, row)
    new_keys = row_address(layer.qkv, row) + 4 * layer.heads * head_dim
    new_values = new_keys + 4 * layer.kv_heads * head_dim
    is_last = row + 1 == len(step.positions) or step.table_starts[row + 1] != step.table_starts[row]
    # The other half of a pair is read too, and zero times a stale NaN is NaN.
    clears_partner = is_last and (slot + 1) % step_depth(element) != 0
    is_first = row == 0 or step.table_starts[row - 1] != step.table_starts[row]
    if is_first or slot == 0:  # Otherwise the row before has brought the pages.
        for head in range(layer.kv_heads):
            _prefetch_slot(element, pool, table, head, position)
    for head in range(layer.kv_heads):
        rotate(layer, layer.k_norm, new_keys, head, position, task.scratch)
        keys = kv_pool.page_address(pool, table, kv_pool.key_run(element, pool, head), page)
        for at in range(head_dim):
            index = packed_index(element, at, slot, PAGE)
            write_element(element, keys, index, read(task.scratch, at))
        for column in range(0, head_dim, TILE_COLUMNS):
            run = kv_pool.value_run(element, pool, head, column)
            values = kv_pool.page_address(pool, table, run, page)
            for at in range(run.width):
                index = packed_index(element, slot, at, run.width)
                write_element(
                    element, values, index, read(new_values, head * head_dim + column + at)
                )
                if clears_partner:
                    write_element(element, values, index + 1, 0)
    return True


@inlined
def _prefetch_slot(
    element: Element, pool: kv_pool.Pool, table: int, head: int, position: int
) -> None:
    """A key touches every line of its page, and stores alone would wait for each in turn."""
    page, slot = divmod(position, PAGE)
    keys = kv_pool.key_run(element, pool, head)
    prefetch_rows(kv_pool.page_address(pool, table, keys, page), 0, 1, keys.page_bytes)
    depth = step_depth(element)
    for column in range(0, pool.head_dim, TILE_COLUMNS):
        run = kv_pool.value_run(element, pool, head, column)
        step_bytes = run.width * depth * element_bytes(element)
        start = kv_pool.page_address(pool, table, run, page) + slot // depth * step_bytes
        prefetch_rows(start, 0, 1, step_bytes)
