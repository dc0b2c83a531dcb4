"""Convs, transposed convs and matmuls as one GEMM: implicit, through an indirection table, or after im2col."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tvm_acl_fusion.schedules.algorithms import packing
from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Operand, Plan, interleaved, tir_kernel
from tvm_acl_fusion.schedules.codegen import k_packing
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter, GemmOperands, GemmTile
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, Convolution, Im2colConvolution, contraction_of
from tvm_acl_fusion.schedules.codegen.conversion import scaled
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, lanes_of
from tvm_acl_fusion.schedules.cpu import cost_model as cpu_costs
from tvm_acl_fusion.schedules.cpu import neon
from tvm_acl_fusion.schedules.cpu.gemm import CpuTile, sweeps_rows, widens_panels
from tvm_acl_fusion.schedules.cpu.rows import span_runs
from tvm_acl_fusion.schedules.gpu import tiles as gpu_tiles
from tvm_acl_fusion.schedules.gpu.mobile.gemm import PointerTile
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS, Conv, ConvTranspose, Declined, MatMul, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import DOTS, FLOAT32, SPLIT_K_DOTS, TENSOR_CORE_DOTS, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, GpuTarget, Target


def _float_offset(gemm: Contraction, tile: GemmTile) -> int:
    """It pays where a short sum has a long epilogue, as in a pointwise conv."""
    if not isinstance(tile, CpuTile) or not tile.by_lane or tile.dot.accumulator != "int32" or gemm.taps > 1:
        return 0
    return 0 if sweeps_rows(gemm, False) else neon.float_offset(gemm.k * tile.dot.pack, tile.dot)


def _emit_gemm(kernel: Kernel, gemm: Contraction, writer: EpilogueWriter, operands: Mapping[str, Argument]) -> None:
    problem, dot, codegen = kernel.problem, kernel.config.dot, writer.codegen
    source, weights, unpacked = operands["source"], operands.get("weights") or operands["right"], "right" in operands
    table, compensation = operands.get("indirection"), operands.get("compensation")
    if dot.is_packed:
        source = source.seen_as(gemm.source)
        weights = weights if unpacked else weights.seen_as(TensorInfo(weights.info.shape[:-1], "int32"))

    def look_up(g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        assert table and isinstance(gemm, Convolution)
        _, taps, m0 = table.info.shape
        offset = codegen.fetch(table, (m // m0 * taps + tap) * m0 + m % m0, 1)
        return offset + gemm.group_offset(g), offset >= 0

    starts_compensated = isinstance(kernel.config, CpuTile)

    def dequantize(value: Expr, group: Expr, column: Expr) -> Expr:
        if compensation and not starts_compensated:
            value = value + codegen.fetch(compensation, group * compensation.info.shape[1] + column, lanes_of(value))
        value = neon.offset_to_float(value) if _float_offset(gemm, kernel.config) else value
        return scaled(value, k_packing.accumulator_scale(problem)) if dot.accumulator == "int32" else value

    padding = k_packing.padding_word(problem, dot)
    gemm_operands = GemmOperands(
        source,
        weights,
        look_up if table else None,
        operands.get("zero_row"),
        padding,
        dequantize,
        compensation=compensation if starts_compensated else None,
        unpacked=unpacked,
    )
    kernel.config.emit(gemm, gemm_operands, writer)


@tir_kernel
def implicit_gemm(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, **operands: Argument) -> None:
    _emit_gemm(kernel, contraction_of(k_packing.k_packed(kernel.problem, kernel.config.dot)), writer, operands)


@tir_kernel
def gemm_after_im2col(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, **operands: Argument) -> None:
    _emit_gemm(kernel, Im2colConvolution(k_packing.k_packed(kernel.problem, kernel.config.dot)), writer, operands)


def tiles_from(fields: Mapping[str, Any], target: Target) -> list[GemmTile]:
    """A tile of each class that the target has, with a record's sizes."""
    m0, n0, dot = fields["m0"], fields["n0"], DOTS[fields["dot"]]
    if isinstance(target, CpuTarget):
        return [CpuTile(m0, n0, fields["block"], dot, target.is_neon)]
    return [*gpu_tiles.from_fields(fields, target)]


def check_auxiliary_size(method: str, elements: Size) -> Declined | None:
    elements = typical(elements)
    is_too_large = elements > MAX_ELEMENTS // 2
    return Declined(f"{method} would need an auxiliary tensor of {elements:,} elements") if is_too_large else None


def _has_window(problem: Problem) -> bool:
    """A pointwise conv's input is a matrix already."""
    return isinstance(problem.op, Conv) and not Convolution(problem).is_pointwise


def _packs_as_it_loads(tile: GemmTile) -> bool:
    """Integers need the sums of their weights, and a mobile GPU's pointer counts on panels."""
    return tile.dot in (FLOAT32, *SPLIT_K_DOTS, *TENSOR_CORE_DOTS) and not isinstance(tile, PointerTile)


class _SingleGemm(Algorithm):
    """Its config is the micro-kernel's tile."""

    gpu_rank: ClassVar[int] = 0  # its cost on GPUs that have no cost model

    def contraction(self, problem: Problem, dot: Dot) -> Contraction:
        return contraction_of(k_packing.k_packed(problem, dot))

    def row_length(self, problem: Problem) -> Size:
        """The length of an output row, if a CPU's tile lies within one."""
        return 0

    def cpu_tiles(self, problem: Problem, target: CpuTarget, dot: Dot | None = None) -> list[tuple[float, CpuTile]]:
        dot = dot or k_packing.legal_dots(problem, target)[0]
        widens = widens_panels(problem.inputs[1], dot, target)
        return cpu_costs.ranked(self.contraction(problem, dot), dot, target, self.row_length(problem), widens)

    def cpu_cycles(self, problem: Problem, target: CpuTarget) -> float:
        return self.cpu_tiles(problem, target)[0][0]

    def cost(self, problem: Problem, target: Target) -> float:
        if isinstance(target, CpuTarget):
            return cpu_costs.with_cold_weights(self.cpu_cycles(problem, target), problem.inputs[1].nbytes, target)
        return gpu_tiles.cycles(contraction_of(problem), target) if target.local_memory else self.gpu_rank

    def default_config(self, problem: Problem, target: Target) -> GemmTile:
        if isinstance(target, CpuTarget):
            return self.cpu_tiles(problem, target)[0][1]
        dot = k_packing.legal_dots(problem, target)[0]
        if dot in TENSOR_CORE_DOTS and not self._repays_tensor_cores(problem, dot, target):
            dot = FLOAT32
        return gpu_tiles.default(self.contraction(problem, dot), dot, target)

    def _repays_tensor_cores(self, problem: Problem, dot: Dot, target: GpuTarget) -> bool:
        """They are worth a kernel that K-packs the source only in a large layer, and one row may leave cores idle."""
        packed, is_in_place = self.contraction(problem, dot), k_packing.is_k_packed(problem, dot)
        if is_in_place and packed.m != 1:
            return True
        copying = 0 if is_in_place else gpu_tiles.launch_cycles([problem.inputs[0], packed.source], target)
        return gpu_tiles.cycles(packed, target, dot) + copying < gpu_tiles.cycles(contraction_of(problem), target)

    def search_space(self, problem: Problem, target: Target) -> Iterable[GemmTile]:
        dots = k_packing.legal_dots(problem, target)
        if isinstance(target, CpuTarget):
            rankings = ([tile for _, tile in self.cpu_tiles(problem, target, dot)] for dot in dots)
            return interleaved(map(cpu_costs.with_other_blocks, rankings))
        return interleaved(gpu_tiles.candidates(self.contraction(problem, dot), dot, target) for dot in dots)

    def check_config(self, problem: Problem, config: GemmTile, target: Target) -> Declined | None:
        if config.dot not in (dots := k_packing.legal_dots(problem, target)):
            return Declined(f"for these types on this target, dot is one of {[dot.name for dot in dots]}")
        return config.check(self.contraction(problem, config.dot), target)

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[GemmTile]:
        return tiles_from(fields, target)

    def _source_element(self, problem: Problem, dot: Dot) -> TensorInfo:
        plain = replace(problem.inputs[0], order=None, view=None)
        return k_packing.source_element(problem, dot) if dot.is_packed else plain

    def plan_source(self, plan: Plan, tile: GemmTile) -> Operand:
        """Adds the kernel that rearranges the source, if it needs one."""
        source, dot = plan.inputs[0], tile.dot
        if not dot.is_packed or k_packing.is_k_packed(plan.problem, dot):
            return source
        return plan.add(packing.pack_source, {"source": source}, self.contraction(plan.problem, dot).source, dot)

    def plan_indirection(self, plan: Plan, tile: GemmTile) -> dict[str, Operand]:
        return {}

    def _gpu_needs_zero_row(self, problem: Problem, tile: GemmTile) -> bool:
        gemm = self.contraction(problem, tile.dot)
        return gpu_tiles.needs_zero_row(tile, problem.op, gemm, isinstance(self, Indirect))

    def plan(self, plan: Plan, config: GemmTile) -> None:
        if isinstance(config, CpuTile) and (dense := config.source_for(plan.problem.inputs[0])) != plan.inputs[0].info:
            copy = plan.add(packing.copy_source, {"source": plan.inputs[0]}, dense, problem=Problem(None, (), dense))
            plan.replace_source(copy)
        problem, dot, weights = plan.problem, config.dot, {"weights": plan.inputs[1]}
        gemm, contraction = contraction_of(k_packing.k_packed(problem, dot)), self.contraction(problem, dot)
        packed = TensorInfo(packing.panels_shape(gemm, config.panel, config.k_step), problem.inputs[1].value_type)
        if dot.is_packed:
            packed = replace(k_packing.weight_element(problem, dot), shape=(*packed.shape, dot.pack))
        in_pairs = isinstance(config, PointerTile) and config.pairs_weights
        packer = packing.pack_weights_in_pairs if in_pairs else packing.pack_weights
        if isinstance(problem.op, MatMul) and not plan.has_constant_weights and _packs_as_it_loads(config):
            panels = {"right": plan.inputs[1]}
        else:
            panels = {"weights": plan.add(packer, weights, packed, dot, packing.weights_only(problem))}
        operands = {"source": self.plan_source(plan, config), **panels, **self.plan_indirection(plan, config)}
        # A CPU's inner loop has no bounds checks, so a row that is found by pointer points to zeros in the padding.
        by_pointer = isinstance(self, Indirect) or isinstance(problem.op, ConvTranspose)
        if (isinstance(config, CpuTile) and by_pointer) or self._gpu_needs_zero_row(problem, config):
            zeros = replace(self._source_element(problem, dot), shape=(gemm.k * dot.pack,))
            operands["zero_row"] = plan.add(packing.zero_row, {}, zeros, problem=Problem(None, (), zeros))
        if (offset := _float_offset(contraction, config)) or k_packing.zero_point(problem, dot):
            skips_padding = isinstance(config, CpuTile) and sweeps_rows(contraction, "zero_row" in operands)
            sums = TensorInfo(
                (gemm.groups * (gemm.taps if skips_padding else 1), packed.shape[1] * config.panel), "int32"
            )
            reduced = packing.with_source_zero_point(problem)
            operands["compensation"] = plan.add(packing.zero_point_compensation, weights, sums, (dot, offset), reduced)
        assert problem.op
        is_im2col = isinstance(contraction, Im2colConvolution)
        emitter, label = gemm_after_im2col if is_im2col else implicit_gemm, f"{problem.op.name}_{self.method}"
        plan.finish(emitter, operands, config, contraction_of(problem).flops, label)


class Direct(_SingleGemm):
    """Implicit GEMM: the kernel computes the offset of each window. A CPU sweeps the output rows."""

    operators, method, gpu_rank = (Conv, ConvTranspose), "direct", 2

    def is_preferred(self, problem: Problem, target: Target) -> bool:
        if not _has_window(problem):
            return isinstance(problem.op, ConvTranspose)
        width = Convolution(problem).width
        if isinstance(target, CpuTarget) and not width.is_symbolic and not Indirect().check(problem, target):
            m0 = self.default_config(problem, target).m0
            return len(span_runs(width, m0)) <= 4  # each kind of border is a copy of the code
        return True

    def row_length(self, problem: Problem) -> Size:
        return problem.output.shape[-2] if _has_window(problem) else 0

    def cpu_cycles(self, problem: Problem, target: CpuTarget) -> float:
        """Of a symbolic width, the first and the last span of each row read a padded copy, and take longer."""
        cycles, tile = super().cpu_cycles(problem, target), self.default_config(problem, target)
        width = problem.output.shape[-2]
        return cycles * (1 + 1.2 * min(tile.m0 / typical(width), 0.5)) if is_symbolic(width) else cycles

    def search_space(self, problem: Problem, target: Target) -> Iterable[GemmTile]:
        is_the_same_as_gemm = isinstance(problem.op, Conv) and not _has_window(problem)
        return () if is_the_same_as_gemm else super().search_space(problem, target)


class Indirect(_SingleGemm):
    """Indirect GEMM: a table holds the offset of each window's pixels. For a symbolic size each tile computes them."""

    operators, method, gpu_rank = (Conv,), "indirect", 1

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        conv = Convolution(problem)
        return check_auxiliary_size(self.method, conv.m * conv.taps)

    def is_preferred(self, problem: Problem, target: Target) -> bool:
        if isinstance(target, GpuTarget) and (target.local_memory or target.architecture in ("midgard", "bifrost")):
            return False
        return _has_window(problem) and (isinstance(target, CpuTarget) or Convolution(problem).k >= VECTOR)

    def cpu_cycles(self, problem: Problem, target: CpuTarget) -> float:
        """Each tap costs a few cycles of pointer arithmetic for each row and panel."""
        conv, n0 = Convolution(problem), Direct().default_config(problem, target).panel
        pointers = conv.groups * typical(conv.m) * conv.taps * ceil_div(conv.n, n0)
        return super().cpu_cycles(problem, target) * 1.05 + (3 if conv.source.is_symbolic else 2) * pointers

    def plan_indirection(self, plan: Plan, tile: GemmTile) -> dict[str, Operand]:
        packed = k_packing.k_packed(plan.problem, tile.dot)
        conv = Convolution(packed)
        if conv.source.is_symbolic:
            return {}
        table = TensorInfo((ceil_div(conv.m, tile.m0), conv.taps, tile.m0), "int32")
        return {"indirection": plan.add(packing.indirection_table, {}, table, problem=packed)}


class Gemm(_SingleGemm):
    """A plain GEMM, for matmuls and pointwise convs, and for other convs after im2col."""

    operators, method = (Conv, MatMul), "gemm"

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        gemm = contraction_of(problem)
        return (
            check_auxiliary_size(self.method, gemm.m * gemm.groups * gemm.taps * gemm.k)
            if _has_window(problem)
            else None
        )

    def is_preferred(self, problem: Problem, target: Target) -> bool:
        return not _has_window(problem)

    def contraction(self, problem: Problem, dot: Dot) -> Contraction:
        packed = k_packing.k_packed(problem, dot)
        return Im2colConvolution(packed) if _has_window(problem) else contraction_of(packed)

    def plan_source(self, plan: Plan, tile: GemmTile) -> Operand:
        if not _has_window(plan.problem):
            return super().plan_source(plan, tile)
        conv = Convolution(k_packing.k_packed(plan.problem, tile.dot))
        shape = (conv.m, conv.groups, conv.taps, conv.k * tile.dot.pack)
        matrix = replace(self._source_element(plan.problem, tile.dot), shape=shape)
        return plan.add(packing.im2col, {"source": plan.inputs[0]}, matrix)
