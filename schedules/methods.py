"""The ways to solve a problem, each as the kernels that it takes."""

import math
from dataclasses import dataclass

from schedules import winograd
from schedules.definitions.contraction import Contraction, Convolution, contraction_of, needs_gathering
from schedules.indexing import ceil_div, round_up
from schedules.kernel import Config, CpuConfig, Kernel, Problem
from schedules.vocabulary import (
    MAX_ELEMENTS,
    Conv2d,
    ConvTranspose2d,
    Declined,
    DepthwiseConv2d,
    Epilogue,
    MatMul,
    Reduce,
    TensorInfo,
)

CONV_METHODS = ("direct", "indirect", "gemm", "winograd")
_LONG_REDUCTION = 256  # longer ones go in two rounds, which keeps threads busy and rounding errors small


@dataclass(frozen=True)
class Launch:
    """A kernel, and where its inputs come from: first count the problem's inputs, then earlier launches' outputs."""

    kernel: Kernel
    sources: tuple[int, ...]


def check_method(problem: Problem, method: str) -> Declined | None:
    """Why a conv cannot use this method, if it cannot."""
    if method not in CONV_METHODS:
        return Declined(f"unknown method {method!r}: choose from {', '.join(CONV_METHODS)}")
    if not isinstance(problem.op, Conv2d):
        return Declined("only a conv2d has a choice of methods")
    if isinstance(problem.op, DepthwiseConv2d) and method != "direct":
        return Declined("a depthwise conv has no sum over channels, so it is always direct")
    conv, window = Convolution(problem), problem.op.window
    if method == "winograd":
        if (conv.height.kernel, conv.width.kernel) != (3, 3):
            return Declined(f"winograd needs a 3×3 kernel, not {conv.height.kernel}×{conv.width.kernel}")
        if (*window.stride, *window.dilation, conv.groups) != (1, 1, 1, 1, 1):
            return Declined("winograd needs a stride of 1, a dilation of 1 and one group")
    scratch = {
        "indirect": conv.rows * conv.taps,
        "gemm": conv.rows * conv.groups * conv.taps * conv.depth,
        "winograd": 36 * max(math.prod(winograd.patch_grid(problem, 2)), conv.depth) * max(conv.depth, conv.columns),
    }
    if scratch.get(method, 0) > MAX_ELEMENTS // 2:
        return Declined(f"{method} would need an auxiliary tensor of {scratch[method]:,} elements")
    return None


def multiplied(problem: Problem, method: str, patch: int) -> Contraction:
    """What the micro-kernel computes: with a Winograd patch, the products in the middle."""
    return contraction_of(winograd.products(problem, patch) if patch else problem, method)


def flops(kernel: Kernel) -> int:
    """The multiplications and additions of a conv or matmul kernel, and 0 for the others."""
    is_depthwise = kernel.role == "root" and isinstance(kernel.problem.op, DepthwiseConv2d)
    if is_depthwise or kernel.role in ("direct", "indirect", "gemm", "winograd_gemm", "winograd_plain_gemm"):
        return contraction_of(kernel.problem).flops
    if kernel.role == "winograd_bands" and kernel.config:
        return contraction_of(winograd.products(kernel.problem, kernel.config.patch)).flops
    return 0


def reads_zeros(problem: Problem, method: str, config: Config) -> bool:
    """A CPU's inner loop tests nothing, so where rows are found one by one, those in the padding point to zeros."""
    return isinstance(config, CpuConfig) and (method == "indirect" or isinstance(problem.op, ConvTranspose2d))


def _packed(problem: Problem, config: Config) -> TensorInfo:
    contraction = contraction_of(problem)
    depth = round_up(contraction.taps * contraction.depth, config.depth_step)
    shape = (contraction.groups, ceil_div(contraction.columns, config.panel), depth, config.panel)
    return TensorInfo(shape, problem.inputs[1].dtype)


def plan(problem: Problem, epilogue: Epilogue, method: str, config: Config | None) -> list[Launch]:
    """The launches in order. The last one applies the epilogue."""
    tensors, launches = list(problem.inputs), []

    def launch(role: str, sources: list[int], output: TensorInfo | None = None, of: Problem = problem) -> int:
        ending = Epilogue((output,)) if output else epilogue
        # Kernels that only rearrange data know their tiles from their output's shape, so more of them are equal.
        tiles = config if not output or role.startswith("winograd") else None
        launches.append(Launch(Kernel(role, of, tuple(tensors[i] for i in sources), ending, tiles), tuple(sources)))
        tensors.append(ending.outputs[0])
        return len(tensors) - 1

    op, everything = problem.op, list(range(len(tensors)))
    if isinstance(op, DepthwiseConv2d):
        channels, height, width, _ = tensors[1].shape
        launch(
            "root", [0, launch("pack_depthwise_weights", [1], TensorInfo((height, width, channels), tensors[1].dtype))]
        )
    elif method == "winograd":
        assert config
        plain = isinstance(config, CpuConfig) and config.plain_weights
        middle = winograd.products(problem, config.patch, padded=plain)
        weights = launch(
            "pack_weights" if plain else "winograd_weights", [1], _packed(problem if plain else middle, config)
        )
        if isinstance(config, CpuConfig) and config.band:
            launch("winograd_bands", [0, weights])
        else:
            factors = [launch("winograd_input", [0], middle.inputs[0]), weights]
            launch(
                "winograd_output",
                [launch("winograd_plain_gemm" if plain else "winograd_gemm", factors, middle.output, middle)],
            )
    elif isinstance(op, Conv2d | ConvTranspose2d | MatMul):
        assert config
        sources, sums = [0, launch("pack_weights", [1], _packed(problem, config))], contraction_of(problem)
        if method == "indirect":
            table = TensorInfo((ceil_div(sums.rows, config.m0), sums.taps, config.m0), "int32")
            sources.append(launch("indirection_table", [], table))
        elif method == "gemm" and needs_gathering(problem):
            windows = TensorInfo((sums.rows, sums.groups, sums.taps, sums.depth), tensors[0].dtype)
            sources[0] = launch("gather_windows", [0], windows)
        if reads_zeros(problem, method, config):
            sources.append(launch("zeros", [], TensorInfo((sums.depth,), tensors[0].dtype)))
        launch(method, sources)
    elif isinstance(op, Reduce) and (count := tensors[0].size // problem.output.size) > _LONG_REDUCTION:
        # Whole rows where that is about as even, because they need no division and no test.
        rows = tensors[0].shape[op.axes[0]]
        parts = rows if max(rows, count // rows) <= 4 * math.isqrt(count) else math.isqrt(count)
        chunks = TensorInfo((parts, *problem.output.shape), problem.output.dtype)
        launch("root", [launch("partial_reduce", [0], chunks)])
    else:
        launch("root" if op else "elementwise", everything)
    return launches
