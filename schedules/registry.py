"""The list of algorithms, and the choice among them. To add an algorithm, add its file and a line here."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tvm_acl_fusion.schedules.algorithms.attention import FlashAttention
from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Launch, Plan
from tvm_acl_fusion.schedules.algorithms.concat import ConcatCopy
from tvm_acl_fusion.schedules.algorithms.depthwise import Depthwise
from tvm_acl_fusion.schedules.algorithms.depthwise_mobile import MobileDepthwise
from tvm_acl_fusion.schedules.algorithms.depthwise_neon import NeonIntegerDepthwise
from tvm_acl_fusion.schedules.algorithms.elementwise import ElementwiseLoop
from tvm_acl_fusion.schedules.algorithms.gemm import Direct, Gemm, Indirect
from tvm_acl_fusion.schedules.algorithms.group_norm import ChunkedGroupNorm
from tvm_acl_fusion.schedules.algorithms.norm import RowLayerNorm, RowSoftmax
from tvm_acl_fusion.schedules.algorithms.pool import CpuAveragePool, WindowPool
from tvm_acl_fusion.schedules.algorithms.rearrange import Rearrangement
from tvm_acl_fusion.schedules.algorithms.recurrent import RecurrentLoop
from tvm_acl_fusion.schedules.algorithms.reduce import AxisReduction
from tvm_acl_fusion.schedules.algorithms.resize import BilinearSampling, Interpolation
from tvm_acl_fusion.schedules.algorithms.winograd import Winograd
from tvm_acl_fusion.schedules.algorithms.winograd_banded import BandedWinograd
from tvm_acl_fusion.schedules.algorithms.winograd_on_the_fly import OnTheFlyWinograd
from tvm_acl_fusion.schedules.ops import Conv, Declined, DepthwiseConv, Epilogue
from tvm_acl_fusion.schedules.ops.dims import is_symbolic
from tvm_acl_fusion.schedules.ops.dots import DOTS
from tvm_acl_fusion.schedules.ops.kernel import Config, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

ALGORITHMS: list[Algorithm] = [
    Direct(),
    Indirect(),
    Gemm(),
    Winograd(),
    BandedWinograd(),
    OnTheFlyWinograd(),
    NeonIntegerDepthwise(),
    Depthwise(),
    MobileDepthwise(),
    WindowPool(),
    CpuAveragePool(),
    AxisReduction(),
    Interpolation(),
    BilinearSampling(),
    Rearrangement(),
    RowSoftmax(),
    RowLayerNorm(),
    ChunkedGroupNorm(),
    FlashAttention(),
    RecurrentLoop(),
    ConcatCopy(),
    ElementwiseLoop(),
]
CONV_METHODS = tuple(dict.fromkeys(algorithm.method for algorithm in ALGORITHMS if Conv in algorithm.operators))

# Tuning records and `explain` give every config of a target the same flat fields. These are their defaults.
_CPU_FIELDS = {"m0": 0, "n0": 0, "block": 1, "patch": 0, "band": 0, "plain_weights": False, "dot": ""}
_GPU_FIELDS = {"m0": 0, "n0": 0, "k0": 1, "threads": (1, 1, 1), "staged": False, "patch": 0, "dot": "", "image": False}


def default_fields(target: Target) -> Mapping[str, Any]:
    return _CPU_FIELDS if isinstance(target, CpuTarget) else _GPU_FIELDS


class Choice(NamedTuple):
    algorithm: Algorithm
    config: Config

    def fields(self, target: Target) -> dict[str, Any]:
        return {**default_fields(target), **self.config.fields()} if self.config and self.config.fields() else {}

    def __str__(self) -> str:
        fields = self.config.fields() if self.config else {}
        return " ".join([self.algorithm.method, *(f"{name}={value}" for name, value in fields.items() if value)])

    def check(self, problem: Problem, target: Target) -> Declined | None:
        """Says why it cannot solve the problem on the target, if it cannot."""
        if self.algorithm not in algorithms_for(problem):
            return Declined(f"{self.algorithm.method} does not compute this operator")
        return self.algorithm.check(problem, target) or self.algorithm.check_config(problem, self.config, target)

    def plan(self, problem: Problem, epilogue: Epilogue, has_constant_weights: bool = True) -> list[Launch]:
        self.algorithm.plan(plan := Plan(problem, epilogue, has_constant_weights), self.config)
        return plan.launches


def algorithms_for(problem: Problem) -> list[Algorithm]:
    return [algorithm for algorithm in ALGORITHMS if type(problem.op) in algorithm.operators]


def check_method(problem: Problem, method: str, target: Target | None = None) -> Declined | None:
    """Says why a conv cannot be forced to this method on this target, or with None on any target."""
    if method not in CONV_METHODS:
        return Declined(f"unknown method {method!r}: choose from {', '.join(CONV_METHODS)}")
    if not isinstance(problem.op, Conv | DepthwiseConv):
        return Declined("only a conv2d has a choice of methods")
    reasons = [algorithm.check(problem, target) for algorithm in algorithms_for(problem) if algorithm.method == method]
    if not reasons:
        return Declined("a depthwise conv has no sum over channels, so it is always direct")
    return reasons[0] if all(reasons) else None


def default_choice(problem: Problem, target: Target, method: str | None = None) -> Choice:
    """The cheapest of the preferred algorithms, or of those with a `method` that `check_method` allows."""
    algorithm, config = _cheapest(problem, target, method)
    # Symbols of one name are equal, so a cached size may hold the TIR variable of an earlier compilation.
    is_stale = is_symbolic(*getattr(config, "__dict__", {}).values())
    return Choice(algorithm, algorithm.default_config(problem, target) if is_stale else config)


@lru_cache(maxsize=1024)  # networks repeat their layers
def _cheapest(problem: Problem, target: Target, method: str | None) -> Choice:
    legal = [algorithm for algorithm in algorithms_for(problem) if not algorithm.check(problem, target)]
    rivals = [x for x in legal if (x.method == method if method else x.is_preferred(problem, target))]
    best = rivals[0] if len(rivals) == 1 else min(rivals, key=lambda algorithm: algorithm.cost(problem, target))
    return Choice(best, best.default_config(problem, target))


def search_space(problem: Problem, target: Target) -> list[Choice]:
    """Every legal choice. The default comes first, and each algorithm's own default before its other configs."""
    space = [default_choice(problem, target)]
    for algorithm in algorithms_for(problem):
        if not algorithm.check(problem, target) and (configs := list(algorithm.search_space(problem, target))):
            space += [Choice(algorithm, config) for config in (algorithm.default_config(problem, target), *configs)]
    return [choice for choice in dict.fromkeys(space) if not choice.check(problem, target)]


def _is_valid(name: str, value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, tuple) and len(value) == len(default) and all(_is_valid(name, x, 1) for x in value)
    if type(value) is not type(default):
        return False
    return (
        value in DOTS if name == "dot" else value >= (0 if isinstance(value, bool) or name in ("patch", "band") else 1)
    )


def parse_choice(problem: Problem, method: str, given: Mapping[str, Any], target: Target) -> Choice | None:
    """The legal choice that a record's method and fields stand for. A record may be edited, or from another release."""
    defaults = default_fields(target)
    fields = {**defaults, **{name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}}
    if not all(name in defaults and _is_valid(name, value, defaults[name]) for name, value in fields.items()):
        return None
    algorithms: Sequence[Algorithm] = [x for x in algorithms_for(problem) if x.method == method]
    choices = (
        Choice(algorithm, config) for algorithm in algorithms for config in algorithm.configs_from(fields, target)
    )
    return next((x for x in choices if x.fields(target) == fields and not x.check(problem, target)), None)
