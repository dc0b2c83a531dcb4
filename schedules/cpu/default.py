"""The CPU's schedules for TE functions.

parallel for outer axes:
    for inner axes, vector of the last axis:
        for reduced axes:  accumulate the vector in registers
        store it
"""

from tvm import s_tir, tirx

from schedules.indexing import Expr, divisors
from schedules.stages import Stage, extent, is_plain, move_to_registers, split_into_stages, split_rows
from schedules.targets import CpuTarget

_PARALLEL_WORK = 1 << 13  # elements below which waking the other threads costs more than it saves
_PARALLEL_ITEMS = 48  # enough to share out evenly; fusing more loops only adds divisions


def _vector_length(size: int, target: CpuTarget, vectors: int) -> int:
    """Divides `size`, because TVM turns a ragged vector into scalars."""
    return max(divisors(size, vectors * target.lanes), key=lambda d: (d % target.lanes == 0, d))


def _vectorize(schedule: s_tir.Schedule, loop: Expr) -> None:
    if extent(schedule, loop) > 1:
        schedule.vectorize(loop)


def _schedule_stage(schedule: s_tir.Schedule, stage: Stage, target: CpuTarget) -> None:
    spatial = stage.spatial
    reducing = [loop for block in stage.reductions for loop in schedule.get_loops(block)]
    work = max(extent(schedule, *spatial, *stage.reduced), extent(schedule, *reducing))
    last = max((i for i, loop in enumerate(spatial) if extent(schedule, loop) > 1), default=0)
    length = _vector_length(extent(schedule, spatial[last]), target, vectors=4)
    tile, vector = schedule.split(spatial[last], [None, length])
    outer = [*spatial[:last], tile]
    if stage.reduced:
        schedule.reorder(*outer, *spatial[last + 1 :], *stage.reduced, vector)
    for block in stage.reductions:
        own, reduced = move_to_registers(schedule, block, tile)
        lanes = max(reversed(own), key=lambda loop: extent(schedule, loop))
        schedule.reorder(*reduced, lanes)
        _vectorize(schedule, lanes)
    _vectorize(schedule, vector)
    if work >= _PARALLEL_WORK:
        count = next((n for n in range(1, len(outer)) if extent(schedule, *outer[:n]) >= _PARALLEL_ITEMS), len(outer))
        schedule.parallel(schedule.fuse(*outer[:count]))
    for block in [*stage.reductions, *[stage.block] * bool(stage.reduced)]:
        _hoist_initialisation(schedule, block)


def _hoist_initialisation(schedule: s_tir.Schedule, block: Expr) -> None:
    count = sum(axis.iter_type == tirx.IterVar.CommReduce for axis in schedule.get(block).iter_vars)
    schedule.decompose_reduction(block, schedule.get_loops(block)[-count - 1])


def schedule(function: tirx.PrimFunc, target: CpuTarget) -> tirx.PrimFunc:
    if not is_plain(function):
        return function
    schedule = s_tir.Schedule(function)
    for stage in split_into_stages(schedule):
        _schedule_stage(schedule, stage, target)
    return schedule.mod["main"]


def schedule_rows(function: tirx.PrimFunc, target: CpuTarget) -> tirx.PrimFunc:
    """Each reduction keeps a vector of partial results, and the row stays in cache between the passes."""
    schedule = s_tir.Schedule(function)
    reductions, rows, columns = split_rows(schedule)
    length = _vector_length(extent(schedule, columns), target, vectors=1)
    for block in reversed(reductions):
        _, lanes = schedule.split(schedule.get_loops(block)[-1], [None, length])
        partial = schedule.rfactor(lanes, -1)
        move_to_registers(schedule, block, rows)
        own, reduced = move_to_registers(schedule, partial, rows)
        lanes = max(reversed(own), key=lambda loop: extent(schedule, loop))
        schedule.reorder(*reduced, lanes)
        _vectorize(schedule, lanes)
    work = extent(schedule, rows, columns)
    _vectorize(schedule, schedule.split(columns, [None, length])[1])
    if work >= _PARALLEL_WORK:
        schedule.parallel(rows)
    return schedule.mod["main"]
