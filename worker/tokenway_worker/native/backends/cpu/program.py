"""Running a whole table of operations in one call, with no return to Python between them."""

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu import attention, linear, records
from tokenway_worker.native.backends.cpu.records import Record, StepRows
from tokenway_worker.native.backends.cpu.target import entry_point, inlined
from tokenway_worker.native.backends.cpu.vectors import Element
from tokenway_worker.native.backends.cpu.work_sharing import Counters, claim, finish_phase


@inlined
def _item_count(op: Record, shape: Record, rows: StepRows) -> int:
    count: int = len(rows.token_ids)
    if op.kind == records.ATTEND:
        count = shape.kv_heads * (len(rows.tiles) - 1)
    elif op.panels:
        count = linear.product_items(op.panels, count)
    return count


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
    scratch = shape.scratch + thread * shape.scratch_stride
    team = (thread, len(counters) - 1)
    for phase in range(len(program)):
        op: Record = program[phase]
        items = _item_count(op, shape, rows)
        done = tried = np.int64(0)
        while True:
            item, tried = claim(counters, phase, items, thread, tried)
            if item < 0:
                break
            done += 1
            if op.panels:
                linear.multiply(element, op, len(rows.token_ids), item, team, scratch)
            elif op.kind == records.ATTEND:
                attention.attend(element, op, shape, rows, item, scratch)
            elif op.kind == records.WRITE_CACHE:
                attention.write_cache(element, op, shape, rows, item, scratch)
            elif op.kind == records.NORM:
                linear.rms_norm(element, op, shape, item)
            elif op.kind == records.EMBED:
                linear.embed(element, op, item, rows.token_ids[item])
            else:
                linear.gather(op, item, rows.token_ids[item])
        finish_phase(counters, phase, items, done)
