"""Passes symbolic sizes, scales and zero points as scalar arguments, so that a kernel's code does not depend on them.

Layers of one shape then share a kernel, and a model that is calibrated anew finds its kernels in the cache.
A float32 is passed as its bits, because TVM would compile a function for each float argument.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.ops import Literal, Quantization
from tvm_acl_fusion.schedules.ops.dims import Dim, Symbol, annotated, known_divisor, of_symbol, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, map_leaves
from tvm_acl_fusion.schedules.ops.targets import Target

_MAX_SCALARS = 48  # with the tensors, they fit the 1,024 bytes of arguments that OpenCL promises


@dataclass(frozen=True)
class _Scalar:
    """Stands for a number in a kernel's description."""

    dtype: str


def extract_scalars(kernel: Kernel) -> tuple[Kernel, tuple[int, ...]]:
    """Returns the kernel without its numbers, and those numbers. An identity stays, since it saves instructions."""
    values: list[int] = []

    def extract(value: float, identity: float) -> Any:
        if value == identity or not math.isfinite(value) or len(values) == _MAX_SCALARS:
            return value
        values.append(value if isinstance(value, int) else Literal.of(value).bits)
        return _Scalar("int32" if isinstance(value, int) else "float32")

    def change(x: Any) -> Any:
        if isinstance(x, Quantization):
            return Quantization(extract(x.zero, 0), extract(float(x.scale), 1))
        return scalar if isinstance(x, Literal) and isinstance(scalar := extract(x.value, 0), _Scalar) else x

    return map_leaves(kernel, change), tuple(values)


def extract_sizes(kernel: Kernel) -> tuple[Kernel, tuple[Dim, ...]]:
    """Returns the kernel with a symbol of its own for each symbolic size, and those sizes. Constant factors stay."""
    symbols: dict[Dim, Dim] = {}

    def change(x: Any) -> Any:
        if not isinstance(x, Dim):
            return x
        factor = known_divisor(x)
        own = of_symbol(annotated(f"size{len(symbols)}at{typical(x // factor)}", 0, typical(x // factor)))
        return factor * symbols.setdefault(x // factor, own)

    return map_leaves(kernel, change), tuple(symbols)


def generate(kernel: Kernel, target: Target) -> tirx.PrimFunc:
    """Returns the kernel's scheduled function. Its parameters are the numbers, the sizes and then the tensors."""
    variables: list[tirx.Var] = []
    sizes: dict[Symbol, tirx.Var] = {}

    def with_variable(symbol: Symbol) -> Dim:
        return of_symbol(replace(symbol, value=sizes.setdefault(symbol, tirx.Var(symbol.name, "int32"))))

    def bind(x: Any) -> Any:
        if isinstance(x, Quantization):
            return Quantization(bind(x.zero), bind(x.scale))
        if isinstance(x, _Scalar):
            variables.append(variable := tirx.Var("scalar", "int32"))
            return variable if x.dtype == "int32" else tirx.reinterpret(x.dtype, variable)
        return x.substitute(with_variable) if isinstance(x, Dim) else x

    bound = map_leaves(kernel, bind)
    function = kernel.emitter(replace(bound, scalars=(*variables, *sizes.values())), target)
    return function.with_attr("global_symbol", kernel.name)


def with_scalars(function: tirx.PrimFunc, kernel: Kernel) -> tirx.PrimFunc:
    return tirx.PrimFunc([*kernel.scalars, *function.params], function.body, function.ret_type, attrs=function.attrs)
