"""Kernels that rearrange weights and inputs for a GEMM micro-kernel. The config of each is its `Dot`."""

import functools
import operator
from dataclasses import replace

from tvm import te, tirx

from tvm_acl_fusion.schedules.algorithms.base import te_kernel
from tvm_acl_fusion.schedules.codegen import k_packing
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, Convolution, contraction_of
from tvm_acl_fusion.schedules.codegen.conversion import centred, narrow
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, guarded, round_up, unravel
from tvm_acl_fusion.schedules.codegen.math import convert
from tvm_acl_fusion.schedules.ops import Conv, MatMul, Shape, TensorInfo, Window
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem


def panels_shape(gemm: Contraction, panel: int, k_step: int = 1) -> Shape:
    """The shape of packed weights, with K counted in words: (group, panel, tap × K, column)."""
    return gemm.groups, ceil_div(gemm.n, panel), round_up(gemm.taps * gemm.k, k_step), panel


def weights_only(problem: Problem) -> Problem:
    """The problem without what packing ignores, such as the image's size, so that equal kernels get one name."""
    op, weights, nothing = problem.op, problem.inputs[1], TensorInfo((1, 1, 1, 1))
    if isinstance(op, MatMul):
        batch = problem.output.shape[:-2] if contraction_of(problem).groups != 1 else weights.shape[:-2]
        return Problem(op, (nothing, weights), TensorInfo((*batch, 1, 1)))
    nothing = TensorInfo((1,) * len(weights.shape))
    op = Conv(Window.unit(op.window.rank), op.groups) if isinstance(op, Conv) else op
    return Problem(op, (nothing, weights), nothing)


def _panels(kernel: Kernel, weights: Placeholder) -> Element:
    gemm, dot = contraction_of(kernel.problem), kernel.config
    padded_k, width, words = *kernel.epilogue.outputs[0].shape[2:4], dot.packed_k(gemm.k)

    def element(g: Expr, panel: Expr, row: Expr, n: Expr, part: Expr = 0) -> Expr:
        if dot.kr:  # the words that are loaded together hold (K / kr, column, kr)
            run, n, k = unravel((row % dot.vector * width + n) * dot.pack + part, (0, width, dot.kr))
            k += run * dot.kr
            row, part = row // dot.vector * dot.vector + k // dot.pack, k % dot.pack
        column = tirx.min(panel * width + n, gemm.n - 1)  # results past the last column are never stored
        tap, word = unravel(row, (gemm.taps, words)) if gemm.taps > 1 else (0, row)
        k = word * dot.pack + part
        index, exists = gemm.weight(g, tap, k, column)
        is_a_tap = padded_k == gemm.taps * words or row < gemm.taps * words
        is_a_channel = gemm.k == words * dot.pack or k < gemm.k
        return guarded(all_of(exists, is_a_tap, is_a_channel), weights(*index))

    return element


@te_kernel
def pack_weights(kernel: Kernel, weights: Placeholder) -> Element:
    """Writes `panels_shape`, in the order in which the micro-kernel reads. K-packing adds an axis within each word."""
    return _panels(kernel, weights)


@te_kernel
def pack_weights_in_pairs(kernel: Kernel, weights: Placeholder) -> Element:
    """As `pack_weights`, with every two rows of a panel interleaved in runs of four columns."""
    plain, width = _panels(kernel, weights), kernel.epilogue.outputs[0].shape[3]

    def element(g: Expr, panel: Expr, row: Expr, n: Expr) -> Expr:
        pair, run, which, column = unravel(row * width + n, (1, width // 4, 2, 4))
        return plain(g, panel, pair * 2 + which, run * 4 + column)

    return element


def with_source_zero_point(problem: Problem) -> Problem:
    """As `weights_only`, but with the source's type and zero point."""
    source, reduced = problem.inputs[0], weights_only(problem)
    assert source.quantization
    typed = replace(reduced.inputs[0], dtype=source.dtype, quantization=replace(source.quantization, scale=1.0))
    return replace(reduced, inputs=(typed, reduced.inputs[1]))


@te_kernel
def zero_point_compensation(kernel: Kernel, weights: Placeholder) -> Element:
    """For each (group, column), minus the source's zero point times the sum of the weights.

    With more rows than groups, the output has a sum for each tap of each group. The config is the `Dot`, and an
    offset to add.
    """
    gemm, (dot, offset) = contraction_of(kernel.problem), kernel.config
    zero = k_packing.zero_point(kernel.problem, dot)
    parts = 1 if kernel.epilogue.outputs[0].shape[0] == gemm.groups else gemm.taps
    tap, k = te.reduce_axis((0, gemm.taps // parts), "tap"), te.reduce_axis((0, gemm.k), "k")

    def total(row: Expr, n: Expr) -> Expr:
        index, exists = gemm.weight(row // parts, row % parts + tap, k, tirx.min(n, gemm.n - 1))
        return te.sum(guarded(exists, centred(weights.stored(*index), weights.info)) * (0 - zero), [tap, k])

    totals = te.compute(kernel.epilogue.outputs[0].shape, total, "total")
    return (lambda *index: totals(*index) + offset) if offset else totals


@te_kernel
def indirection_table(kernel: Kernel) -> Element:
    """For each (tile, tap, pixel of the tile), the offset of the input pixel, or −1 for padding."""
    conv, m0 = Convolution(kernel.problem), kernel.epilogue.outputs[0].shape[2]

    def element(tile: Expr, tap: Expr, m: Expr) -> Expr:
        offset, exists = conv.row(0, tirx.min(tile * m0 + m, conv.m - 1), tap)
        return tirx.Select(tirx.convert(exists), tirx.convert(offset).astype("int32"), tirx.const(-1, "int32"))

    return element


@te_kernel
def zero_row(kernel: Kernel) -> Element:
    return lambda k: tirx.const(0, "float32")


@te_kernel
def im2col(kernel: Kernel, source: Placeholder) -> Element:
    """Copies each window into a row of a matrix: (pixel, group, tap, channel)."""
    conv, padded_k = Convolution(kernel.problem), kernel.epilogue.outputs[0].shape[3]

    def element(m: Expr, g: Expr, tap: Expr, k: Expr) -> Expr:
        index, exists = conv.pixel(m, tap)
        return guarded(all_of(exists, padded_k == conv.k or k < conv.k), source(*index, g * conv.k + k))

    return element


@te_kernel
def copy_source(kernel: Kernel, source: Placeholder) -> Element:
    """Puts the channels side by side, in the output's type."""
    return source


@te_kernel
def pack_source(kernel: Kernel, source: Placeholder) -> Element:
    """K-packs a source that has another type, strided channels, or a K that is no whole number of words."""
    dot, channels = kernel.config, contraction_of(kernel.problem).k
    words, bits, element_type = dot.packed_k(channels), 32 // dot.pack, k_packing.source_element(kernel.problem, dot)

    def part(index: tuple[Expr, ...], nth: int) -> Expr:
        k = index[-1] % words * dot.pack + nth
        exists = (words - 1) * dot.pack + nth < channels or k < channels
        value = guarded(exists, source(*index[:-1], index[-1] // words * channels + k))
        if dot.pack == 1:
            return source.math.to_bits(value)
        return (convert(narrow(value, element_type, source.math), "int32") & (2**bits - 1)) << nth * bits

    return lambda *index: functools.reduce(operator.or_, [part(index, nth) for nth in range(min(dot.pack, channels))])
