"""Attention in which one thread takes a tile of rows through all the stages."""

from tokenway_worker.native.backends.cpu.kernels.attention import stages
from tokenway_worker.native.backends.cpu.kernels.attention.layer import Layer
from tokenway_worker.native.backends.cpu.kernels.attention.stages import Queries
from tokenway_worker.native.backends.cpu.kernels.step import Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import commit
from tokenway_worker.native.backends.cpu.simd.compiler import operation
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element
from tokenway_worker.native.backends.cpu.simd.target import TILE_COLUMNS, TILE_ROWS
from tokenway_worker.native.backends.cpu.simd.tiles import prefetch_rows, row_address
from tokenway_worker.native.backends.cpu.simd.vectors import write


@operation
def attend(element: Element, layer: Layer, step: Step, task: Task) -> bool:
    """A few rows of one sequence, for all the query heads that share one KV head."""
    kv_head, tile = divmod(task.item, len(step.tile_starts))
    first_row = int(step.tile_starts[tile])
    rows = step.tile_ends[tile] - first_row
    group = layer.heads // layer.kv_heads
    scratch = stages.divide_scratch(layer, task.scratch)
    group_bytes = 4 * group * layer.head_dim
    first_query = row_address(layer.qkv, first_row) + kv_head * group_bytes
    prefetch_rows(first_query, layer.qkv.stride, rows, group_bytes)
    for skipped in range(0, rows * group, TILE_ROWS):
        queries = Queries(kv_head, first_row, skipped, min(TILE_ROWS, rows * group - skipped))
        first = stages.query_at(layer, queries, 0)
        last = stages.query_at(layer, queries, queries.size - 1)
        context = stages.context_of(layer, step, first.row, last.row)
        stages.load_queries(element, layer, step, queries, scratch)
        stages.score(element, layer.pool, context, queries, scratch)
        for index in range(queries.size):
            row, head = stages.query_at(layer, queries, index)
            scores = row_address(scratch.scores, index)
            total = stages.softmax(element, layer, context, head, int(step.positions[row]), scores)
            write(scratch.totals, index, total)
        for column in range(0, layer.head_dim, TILE_COLUMNS):
            stages.weigh(
                element, layer.pool, context, queries, column, scratch.scores, scratch.heads
            )
        if skipped == 0 and not commit(task.lease):
            return False
        stages.write_results(element, layer, queries, 0, layer.head_dim, scratch)
    return True
