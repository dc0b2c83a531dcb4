"""The CPU's schedules for TE functions.

parallel for outer axes:
    for inner axes, vector of the last axis:
        for reduced axes:  accumulate the vector in registers
        store it
"""

from tvm import s_tir, tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr, divisors
from tvm_acl_fusion.schedules.codegen.loop_nests import (
    LoopNest,
    extent,
    is_plain,
    move_to_registers,
    size_of,
    split_into_loop_nests,
)
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, known_divisor
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

_STACK = "global"  # on a CPU, TVM puts small buffers of this scope on the stack, and "local" ones on the heap
_PARALLEL_WORK = 1 << 14  # elements below which waking the other threads costs more than it saves
_PARALLEL_ITEMS = 48  # enough to share out evenly; fusing more loops only adds divisions


def _vector_length(size: Size, target: CpuTarget, vectors: int) -> int:
    """Divides `size` if it can, because a ragged vector is computed as scalars."""
    if is_symbolic(size % target.lanes):
        return target.lanes
    return max(divisors(known_divisor(size), vectors * target.lanes), key=lambda d: (d % target.lanes == 0, d))


def _vectorize(schedule: s_tir.Schedule, loop: Expr) -> None:
    if not is_symbolic(size := size_of(schedule, loop)) and size > 1:
        schedule.vectorize(loop)


def _accumulate(schedule: s_tir.Schedule, block: Expr, spatial: list[Expr], reduced: list[Expr]) -> None:
    """Makes the longest spatial loop the vector, inside the reducing ones."""
    if not spatial:  # a reduction to one number
        return
    lanes = max(reversed(spatial), key=lambda loop: extent(schedule, loop))
    schedule.reorder(*(loop for loop in spatial if loop is not lanes), *reduced, lanes)
    _vectorize(schedule, lanes)
    schedule.decompose_reduction(block, reduced[0])


def _schedule_nest(schedule: s_tir.Schedule, nest: LoopNest, target: CpuTarget) -> None:
    spatial = nest.spatial
    reducing = [loop for block in nest.reductions for loop in schedule.get_loops(block)]
    work = max(extent(schedule, *spatial, *nest.reduced), extent(schedule, *reducing))
    last = max((i for i, loop in enumerate(spatial) if extent(schedule, loop) > 1), default=0)
    length = _vector_length(size_of(schedule, spatial[last]), target, vectors=4)
    tile, vector = schedule.split(spatial[last], [None, length])
    accumulators = [(block, *move_to_registers(schedule, block, tile, _STACK)) for block in nest.reductions]
    if work >= _PARALLEL_WORK:
        outer = [*spatial[:last], tile]
        count = next((n for n in range(1, len(outer)) if extent(schedule, *outer[:n]) >= _PARALLEL_ITEMS), len(outer))
        schedule.parallel(schedule.fuse(*outer[:count]))
    if nest.reduced:
        accumulators.append((nest.block, [*spatial[last + 1 :], vector], nest.reduced))
    else:
        _vectorize(schedule, vector)
    for accumulator in accumulators:
        _accumulate(schedule, *accumulator)


def schedule(function: tirx.PrimFunc, target: CpuTarget) -> tirx.PrimFunc:
    if not is_plain(function):
        return function
    schedule = s_tir.Schedule(function)
    for nest in split_into_loop_nests(schedule):
        _schedule_nest(schedule, nest, target)
    return schedule.mod["main"]
