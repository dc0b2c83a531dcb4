"""The GPU's schedules for TE functions: a thread for each output element, with its reduction in a register."""

from tvm import ir, s_tir, tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr, divisors
from tvm_acl_fusion.schedules.codegen.loop_nests import (
    is_plain,
    move_to_registers,
    size_of,
    split_into_loop_nests,
)
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, known_divisor, typical
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

_WARP = 32
_LOADS_IN_FLIGHT = 16  # how far a reduction is unrolled


def work_group_size(threads: Size, target: GpuTarget) -> int:
    """Smaller groups where large ones would leave cores idle."""
    size = min(target.work_group, 128)
    while size > _WARP and typical(threads) < size * target.cores:
        size //= 2
    return size if is_symbolic(threads) else min(size, threads)


def _bind(schedule: s_tir.Schedule, loop: Expr, target: GpuTarget) -> None:
    group, thread = schedule.split(loop, [None, work_group_size(size_of(schedule, loop), target)])
    schedule.bind(group, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")


def _unroll(schedule: s_tir.Schedule, reduced: list[Expr]) -> None:
    budget = _LOADS_IN_FLIGHT
    for loop in reversed(reduced):
        size = size_of(schedule, loop)
        part = divisors(known_divisor(size), budget)[-1]
        schedule.unroll(schedule.split(loop, [None, part])[1])
        budget = budget // part if part == size else 1


def _on_one_thread(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """For loops that may carry dependencies. What TVM has already bound to threads stays as it is."""
    if "thread_extent" in (text := function.script()) or "launch_thread" in text or "thread_binding" in text:
        return function
    one, thread = tirx.const(1, "int32"), tirx.Var("thread", "int32")
    axis = tirx.IterVar(ir.Range(0, 1), thread, tirx.IterVar.ThreadIndex, "threadIdx.x")
    root = function.body.block
    body = tirx.For(thread, 0, one, tirx.ForKind.THREAD_BINDING, root.body, axis)
    block = s_tir.SBlock([], root.reads, root.writes, "root", body, None, root.alloc_buffers, root.match_buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block))


def schedule(function: tirx.PrimFunc, target: GpuTarget) -> tirx.PrimFunc:
    if not is_plain(function):
        return _on_one_thread(function)
    schedule = s_tir.Schedule(function)
    for nest in split_into_loop_nests(schedule):
        if nest.reduced:
            schedule.reorder(*nest.spatial, *nest.reduced)
        accumulators = [move_to_registers(schedule, block, nest.spatial[-1], "local") for block in nest.reductions]
        _bind(schedule, schedule.fuse(*nest.spatial), target)
        for _, reduced in accumulators:
            _unroll(schedule, reduced)
    return schedule.mod["main"]
