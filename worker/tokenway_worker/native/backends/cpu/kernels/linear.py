"""Products with packed weights.

A matrix is stored in panels of 32 output columns: [panel][step][column][term of the step].
A compact panel holds the same in fewer bits.
"""

from tokenway_worker.native.backends.cpu.kernels import records
from tokenway_worker.native.backends.cpu.kernels.records import Record
from tokenway_worker.native.backends.cpu.kernels.work_sharing import (
    Lease,
    read_lease,
    settle,
    stretch_start,
)
from tokenway_worker.native.backends.cpu.simd import compact
from tokenway_worker.native.backends.cpu.simd.target import (
    HALF_TILE_ROWS,
    LANES,
    PANEL,
    TILE_ROWS,
    inlined,
    kernel,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    TILE_COLUMNS,
    Tile,
    accumulate,
    prefetch_rows,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.simd.vectors import (
    LOG2_E,
    Element,
    element_bytes,
    load,
    operand_exp2,
    splat,
    step_depth,
    store,
    store_operand,
)

ROW_BLOCK = 128
"""Rows that pass over a panel together. They stay in the second-level cache for the next panel."""
_STREAM_AHEAD = 8192  # Bytes. A single pass is bound by memory, and this measured best.
_GROUP_ROWS = 32  # Their sums wait in scratch memory, and are written together.
_SUMS_BYTES = 4 * PANEL * _GROUP_ROWS


def scratch_bytes(depth: int) -> int:
    """A group's sums, and a compact panel when expanded."""
    return _SUMS_BYTES + 2 * PANEL * depth


@inlined
def product_items(panels: int, rows: int) -> int:
    return panels * ((rows + ROW_BLOCK - 1) // ROW_BLOCK)


@kernel
def multiply(
    element: Element, op: Record, rows: int, lease: Lease, team: tuple[int, int], scratch: int
) -> bool:
    """One panel times one block of rows, while the weights that follow arrive from memory."""
    item = read_lease(lease)[0]
    panel, first = item % op.panels, item // op.panels * ROW_BLOCK
    end = min(rows, first + ROW_BLOCK)
    stored = weights = op.weights + panel * op.panel_bytes
    # Decoding within a pass hides behind the wait for memory. With many passes, it is done once.
    decodes = compact.applies(element, op)
    if decodes and end - first > _GROUP_ROWS:
        weights, decodes = scratch + _SUMS_BYTES, False
        compact.expand(stored, op.depth, weights)
    # Spread the fetching over all passes, so that it overlaps all of the arithmetic.
    passes = (end - first + TILE_ROWS - 1) // TILE_ROWS * (PANEL // TILE_COLUMNS)
    share = op.panel_bytes // passes
    ahead = stored + _STREAM_AHEAD if passes == 1 else _weights_after(op, rows, item, team)
    result_bytes = 4 * PANEL
    if op.kind == records.GATED_LINEAR:
        result_bytes = 4 * LANES // step_depth(element)
    for group in range(first, end, _GROUP_ROWS):
        size = min(_GROUP_ROWS, end - group)
        for offset in range(0, size, TILE_ROWS):
            left = (op.source + (group + offset) * op.source_stride, op.source_stride)
            count, sums = min(TILE_ROWS, size - offset), scratch + 4 * PANEL * offset
            results = op.target + (group + offset) * op.target_stride + panel * result_bytes
            prefetch_rows(results, op.target_stride, count, result_bytes)
            for column in range(0, PANEL, TILE_COLUMNS):
                right, fetch = (weights, op.depth, column, decodes), (ahead, share)
                # A tile taller than `count` computes padding rows, which nothing reads.
                if count == 1:
                    _pass(element, zero_tile(1), left, right, fetch, sums)
                elif count <= HALF_TILE_ROWS:
                    _pass(element, zero_tile(HALF_TILE_ROWS), left, right, fetch, sums)
                else:
                    _pass(element, zero_tile(TILE_ROWS), left, right, fetch, sums)
                ahead += share
        if compact.applies(element, op):
            left = (op.source + group * op.source_stride, op.source_stride)
            compact.restore_sums(element, stored, left, size, scratch)
        if group == first and not settle(lease):
            return False
        for offset in range(size):
            _finish_row(element, op, group + offset, panel, scratch + 4 * PANEL * offset)
    return True


@inlined
def _weights_after(op: Record, rows: int, item: int, team: tuple[int, int]) -> int:
    """The panel that this thread most likely takes next, in this product or the following one."""
    thread, threads = team
    if item + 1 != stretch_start(product_items(op.panels, rows), thread + 1, threads):
        return op.weights + (item + 1) % op.panels * op.panel_bytes  # type: ignore[no-any-return]
    panel = stretch_start(product_items(op.next_panels, rows), thread, threads) % op.next_panels
    return op.next_weights + panel * op.next_panel_bytes  # type: ignore[no-any-return]


@inlined
def _pass(
    element: Element,
    tile: Tile,
    left: tuple[int, int],
    right: tuple[int, int, int, bool],
    fetch: tuple[int, int],
    sums: int,
) -> None:
    """One tile's way through a panel. `fetch` is the address and size of what is needed next."""
    weights, depth, column, decodes = right
    ahead, size = fetch
    if decodes:
        tile = compact.accumulate(element, tile, weights, depth, left, fetch)
    else:
        steps = depth // step_depth(element)
        column_bytes = step_depth(element) * element_bytes(element)
        start, pace = weights + column * column_bytes, (size + steps - 1) // steps
        columns = (start, start + LANES * column_bytes, PANEL * column_bytes)
        tile = accumulate(element, tile, steps, left, columns, (ahead, ahead + pace // 2, pace))
    store_tile(tile, sums + 4 * column, 4 * PANEL)


@inlined
def _finish_row(element: Element, op: Record, row: int, panel: int, sums: int) -> None:
    low, high = load(sums, 0), load(sums, LANES)
    column, target = panel * PANEL, op.target + row * op.target_stride
    if op.bias:
        low, high = low + load(op.bias, column), high + load(op.bias, column + LANES)
    if op.kind == records.GATED_LINEAR:
        # The panel holds 16 columns of the gate and the same 16 of the up-projection.
        silu = low / (splat(1) + operand_exp2(element, low * splat(-LOG2_E)))
        store_operand(element, target, panel * LANES, silu * high)
        return
    if op.kind == records.ADD_LINEAR:
        low, high = low + load(target, column), high + load(target, column + LANES)
    store(target, column, low)
    store(target, column + LANES, high)
