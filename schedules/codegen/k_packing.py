"""K-packing: two or four narrow input channels share one int32 word, as dot-product instructions want.

With its input channels counted in words, such a conv is an ordinary one with a shorter K. So the loop nests and their
tiles serve unchanged, and only the multiplication and the packing of the weights differ.
"""

import functools
import math
import operator
from dataclasses import replace

from tvm_acl_fusion.schedules.codegen.builder import LONGEST_PLAIN_DOT
from tvm_acl_fusion.schedules.codegen.contraction import contraction_of
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div
from tvm_acl_fusion.schedules.ops import ChannelView, Conv, ConvTranspose, Quantization, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import is_at_least, is_symbolic
from tvm_acl_fusion.schedules.ops.dots import (
    BF16,
    BFMMLA,
    FLOAT16,
    FLOAT32,
    MMA,
    MMA_TF32,
    S8S8,
    S16,
    SMMLA,
    SMULL,
    SPLIT_K_DOTS,
    U8S8,
    Dot,
)
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_LONGEST_INTEGER_SUM = 2**31 // 255**2  # products of 8-bit values that cannot overflow int32
_SPLIT_K_GAIN = 0.93  # of the instructions; a smaller saving is lost to the narrower tiles
_MATRIX_FORMS = {S8S8: SMMLA, BF16: BFMMLA}


def is_integer(problem: Problem) -> bool:
    """Whether a conv or matmul runs in integers."""
    gemm = contraction_of(problem)
    return all(x.quantization for x in problem.inputs) and is_at_least(_LONGEST_INTEGER_SUM, gemm.taps * gemm.k)


def integer_dot(weights: TensorInfo, target: Target) -> Dot:
    """The target's best dot product for these quantised weights."""
    assert weights.quantization
    fits_int8 = (weights.dtype, weights.quantization.zero) in [("int8", 0), ("uint8", 128)]
    dots = (U8S8, S8S8, SMULL) if weights.quantization.is_narrow_range else (U8S8, S8S8)
    return next((dot for dot in dots if fits_int8 and dot in target.dots), S16)


def _with_matrix_form(dot: Dot, problem: Problem, target: Target) -> list[Dot]:
    """Adds Arm's matrix instruction. It is the better one for several rows, unless it pads K further."""
    if (matrix := _MATRIX_FORMS.get(dot)) not in target.dots:
        return [dot]
    gemm = contraction_of(problem)
    return [matrix, dot] if gemm.m != 1 and matrix.packed_k(gemm.k) == dot.packed_k(gemm.k) else [dot, matrix]


def _float_dots(problem: Problem, target: CpuTarget) -> list[Dot]:
    """Splitting K among the lanes pays where the FMAs that it saves outweigh adding up those lanes."""
    if is_symbolic((gemm := contraction_of(problem)).n):
        return [FLOAT32]

    def instructions(dot: Dot) -> float:
        """For one row. Each takes a load of the input too, unless several vectors share that."""
        vectors = ceil_div(gemm.n, target.lanes_for(dot))
        return (max(vectors, 1.2) * gemm.taps * gemm.k / dot.vector) + vectors * 3 * math.log2(dot.vector)

    dots = [dot for dot in SPLIT_K_DOTS if dot.kr <= target.lanes and is_k_packed(problem, dot)]
    best = min(dots, key=instructions, default=FLOAT32)
    return [best, FLOAT32] if instructions(best) < _SPLIT_K_GAIN * instructions(FLOAT32) else [FLOAT32]


def legal_dots(problem: Problem, target: Target) -> list[Dot]:
    """The dot products that can compute the problem, the best first."""
    source, weights = problem.inputs
    if is_integer(problem):
        return _with_matrix_form(S16 if source.dtype == "int16" else integer_dot(weights, target), problem, target)
    if is_symbolic(contraction_of(problem).k):
        return [FLOAT32]
    if weights.dtype == "bfloat16" and BF16 in target.dots:
        return [*_with_matrix_form(BF16, problem, target), FLOAT32]
    if problem.half_arithmetic and weights.dtype == "float16" and isinstance(target, CpuTarget):
        gemm = contraction_of(problem)
        # A single row waits for its weights, so float32 sums cost it nothing.
        return [FLOAT16, FLOAT32] if gemm.m != 1 and gemm.taps * gemm.k <= LONGEST_PLAIN_DOT else [FLOAT32]
    if problem.half_arithmetic and source.dtype == weights.dtype == "float16":
        return [FLOAT16, FLOAT32]
    if weights.dtype == "float16" and MMA in target.dots:
        return [MMA if is_k_packed(problem, MMA) else MMA_TF32, FLOAT32]
    if isinstance(target, CpuTarget) and not target.is_neon and weights.dtype == "float32":
        return _float_dots(problem, target)
    return [FLOAT32]


def is_k_packed(problem: Problem, dot: Dot) -> bool:
    """Whether the source can be read as words in place."""
    return problem.inputs[0].dtype == dot.source and contraction_of(problem).reads_vectors(dot.pack * dot.vector)


def source_element(problem: Problem, dot: Dot) -> TensorInfo:
    """The type of one source value within a word. The zero point shifts between signed and unsigned."""
    source = problem.inputs[0]
    if not source.quantization or dot.accumulator != "int32":
        return TensorInfo((), dot.source)
    quantization = (source if dot == S16 else source.stored_as(dot.source)).quantization
    return TensorInfo((), dot.source, quantization=quantization)


def weight_element(problem: Problem, dot: Dot) -> TensorInfo:
    """The type of one packed weight, from which the zero point has been subtracted."""
    given = problem.inputs[1].quantization
    quantization = Quantization(0, given.scale) if given and dot.accumulator == "int32" else None
    return TensorInfo((), dot.weights, quantization=quantization)


def zero_point(problem: Problem, dot: Dot) -> int:
    """The zero point of the values within the source's words."""
    quantization = source_element(problem, dot).quantization
    return quantization.zero if quantization else 0


def padding_word(problem: Problem, dot: Dot) -> Expr:
    """The word that holds the zero point in each of its values."""
    bits, zero = 32 // dot.pack, zero_point(problem, dot)
    # Shifts, since the top value may overflow a signed multiplication.
    word = functools.reduce(operator.or_, [(zero & 2**bits - 1) << shift for shift in range(0, 32, bits)])
    return word - 2**32 if isinstance(word, int) and word >= 2**31 else word


def accumulator_scale(problem: Problem) -> float:
    """The real value of one unit of an integer accumulator."""
    return math.prod(tensor.quantization.scale for tensor in problem.inputs if tensor.quantization)


def k_packed(problem: Problem, dot: Dot) -> Problem:
    """The problem with its input channels counted in words. Each group's are padded to a whole vector."""
    if not dot.is_packed:
        return problem
    (source, weights), k = problem.inputs, contraction_of(problem).k
    words, groups = dot.packed_k(k), source.shape[-1] // k
    packed = TensorInfo((*source.shape[:-1], groups * words), "int32")
    if is_k_packed(problem, dot):
        view = source.view and ChannelView(source.view.offset // dot.pack, source.view.stride // dot.pack)
        packed = replace(packed, order=source.order, view=view)
    shape = list(weights.shape)
    axis = -1 if isinstance(problem.op, Conv) else 0 if isinstance(problem.op, ConvTranspose) else -2
    shape[axis] = shape[axis] // k * words
    return replace(problem, inputs=(packed, TensorInfo(tuple(shape), "int32")))
