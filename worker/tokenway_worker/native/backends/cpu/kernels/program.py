"""Running a whole table of operations in one call, with no return to Python between them."""

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu.kernels import attention, linear, records, rowwise
from tokenway_worker.native.backends.cpu.kernels.records import Record, StepRows
from tokenway_worker.native.backends.cpu.kernels.work_sharing import (
    Counters,
    Lease,
    claim,
    finish_phase,
    read_lease,
    settle,
    take_lease,
)
from tokenway_worker.native.backends.cpu.simd import atomics
from tokenway_worker.native.backends.cpu.simd.target import entry_point, inlined
from tokenway_worker.native.backends.cpu.simd.vectors import Element

_LEAST_PATIENCE_NS = 10_000


@inlined
def _item_count(op: Record, shape: Record, rows: StepRows) -> int:
    count: int = len(rows.token_ids)
    if op.kind == records.ATTEND:
        count = shape.kv_heads * (len(rows.tiles) - 1)
    elif op.panels:
        count = linear.product_items(op.panels, count)
    return count


@inlined
def _run_item(
    element: Element, op: Record, shape: Record, rows: StepRows, lease: Lease, team: tuple[int, int]
) -> bool:
    """False if another thread has settled the lease."""
    item, scratch = read_lease(lease)[0], shape.scratch + team[0] * shape.scratch_stride
    if op.panels:
        return bool(linear.multiply(element, op, len(rows.token_ids), lease, team, scratch))
    if op.kind == records.ATTEND:
        return bool(attention.attend(element, op, shape, rows, lease, scratch))
    # The rest write from their start, and are too short to be interrupted often.
    if not settle(lease):
        return False
    if op.kind == records.WRITE_CACHE:
        attention.write_cache(element, op, shape, rows, item, scratch)
    elif op.kind == records.NORM:
        rowwise.rms_norm(element, op, shape, item)
    elif op.kind == records.EMBED:
        rowwise.embed(element, op, item, rows.token_ids[item], scratch)
    else:
        rowwise.gather(op, item, rows.token_ids[item])
    return True


@entry_point
def run_program(
    thread: int,
    counters: Counters,
    element: Element,
    program: NDArray[np.void],
    shapes: NDArray[np.void],
    rows: StepRows,
) -> None:
    shape: Record = shapes[0]
    for phase in range(len(program)):
        op: Record = program[phase]
        items, began = _item_count(op, shape, rows), atomics.nanoseconds()
        done, tried = 0, np.int64(0)
        while True:
            item, tried = claim(counters, phase, items, thread, tried)
            if item >= 0:
                lease = take_lease(counters, thread, phase, item, done + 1)
            else:
                # Twice the time of this thread's own items tells a stalled item from a long one.
                patience = _LEAST_PATIENCE_NS + 2 * (atomics.nanoseconds() - began) // max(1, done)
                lease = finish_phase(counters, thread, phase, items, done, patience)
                if not lease[1]:
                    break
            is_ours = _run_item(element, op, shape, rows, lease, (thread, len(counters) - 1))
            done = read_lease(lease)[1] if is_ours else 0
