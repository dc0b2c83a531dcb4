"""The steps that the CPU's and the GPU's fallback schedules share."""

import math
from contextlib import suppress
from dataclasses import dataclass

from tvm import s_tir, tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.ops.dims import Size, from_tir, is_annotated, is_symbolic, typical


@dataclass
class LoopNest:
    """One loop nest of a function. `reductions` are the blocks to compute inside it, each in a register."""

    block: Expr
    spatial: list[Expr]
    reduced: list[Expr]
    reductions: list[Expr]


def size_of(schedule: s_tir.Schedule, loop: Expr) -> Size:
    return from_tir(schedule.get(loop).extent)


def extent(schedule: s_tir.Schedule, *loops: Expr) -> int:
    """The number of iterations at the typical size. A symbolic loop never counts as a unit loop."""
    sizes = [size_of(schedule, loop) for loop in loops]
    return math.prod(max(typical(size), 2) if is_symbolic(size) else size for size in sizes)


def blocks(schedule: s_tir.Schedule) -> list[Expr]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def is_reduction(schedule: s_tir.Schedule, block: Expr) -> bool:
    return any(axis.iter_type == tirx.IterVar.CommReduce for axis in schedule.get(block).iter_vars)


def is_plain(function: tirx.PrimFunc) -> bool:
    """Whether it is nothing but rectangular serial loop nests around blocks with a variable for each loop."""

    def plain(statement: Expr, depth: int) -> bool:
        if isinstance(statement, tirx.SeqStmt):
            return all(plain(part, depth) for part in statement.seq)
        if isinstance(statement, tirx.For):
            size = statement.extent
            is_rectangular = all(map(is_annotated, tirx.analysis.undefined_vars(size))) and from_tir(size) != 0
            return statement.kind == tirx.ForKind.SERIAL and is_rectangular and plain(statement.body, depth + 1)
        if not isinstance(statement, s_tir.SBlockRealize):
            return False
        axes = statement.block.iter_vars
        known = all(axis.iter_type in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce) for axis in axes)
        return known and bool(axes) and (len(axes) == depth or (len(axes), depth) == (1, 0))

    return isinstance(function.body, s_tir.SBlockRealize) and plain(function.body.block.body, 0)


def _by_kind(schedule: s_tir.Schedule, block: Expr) -> tuple[list[Expr], list[Expr]]:
    """The block's own spatial and reducing loops, which are the innermost around it."""
    axes = schedule.get(block).iter_vars
    spatial: list[Expr] = []
    reduced: list[Expr] = []
    for loop, axis in zip(list(schedule.get_loops(block))[-len(axes) :], axes, strict=True):
        (spatial if axis.iter_type == tirx.IterVar.DataPar else reduced).append(loop)
    return spatial, reduced


def _loops(schedule: s_tir.Schedule, block: Expr) -> tuple[list[Expr], list[Expr]]:
    if not schedule.get_loops(block):
        return [schedule.add_unit_loop(block)], []
    spatial, reduced = _by_kind(schedule, block)
    return spatial or [schedule.add_unit_loop(reduced[0])], reduced


def split_into_loop_nests(schedule: s_tir.Schedule) -> list[LoopNest]:
    """Inlines what can be inlined, and hands each reduction to the nest that reads it element for element."""
    for block in blocks(schedule):
        # Inlining into several readers doubles the expression at each step of a chain.
        if not is_reduction(schedule, block) and len(schedule.get_consumers(block)) == 1:
            with suppress(s_tir.ScheduleError):  # an output, for one, must stay
                schedule.compute_inline(block)
    outputs = [schedule.get(block) for block in schedule.get_output_blocks(schedule.get_sblock("root"))]
    nests: list[LoopNest] = []
    for block in blocks(schedule):
        spatial, reduced = _loops(schedule, block)
        if nests and schedule.get(nests[-1].spatial[0]).same_as(schedule.get(spatial[0])):
            continue  # another output of the same nest
        nest = LoopNest(block, spatial, reduced, [])
        if nests and (last := nests[-1]).reduced and not reduced and schedule.get(last.block) not in outputs:
            readers = [schedule.get(schedule.get_loops(reader)[0]) for reader in schedule.get_consumers(last.block)]
            only_here = readers and all(reader.same_as(schedule.get(spatial[0])) for reader in readers)
            if only_here and _sizes(schedule, last.spatial) == _sizes(schedule, spatial):
                nest.reductions.append(nests.pop().block)
        nests.append(nest)
    return nests


def _sizes(schedule: s_tir.Schedule, loops: list[Expr]) -> list[Size]:
    return [size for loop in loops if (size := size_of(schedule, loop)) != 1]


def move_to_registers(schedule: s_tir.Schedule, block: Expr, loop: Expr, scope: str) -> tuple[list[Expr], list[Expr]]:
    """Computes a reduction under `loop`. Returns the spatial and the reducing loops that it has there."""
    schedule.compute_at(block, loop, preserve_unit_loops=True)
    for buffer in range(len(schedule.get(block).writes)):
        schedule.set_scope(block, buffer, scope)
    return _by_kind(schedule, block)
