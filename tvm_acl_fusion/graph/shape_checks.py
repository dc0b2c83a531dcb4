"""The conditions on symbolic sizes that a run checks before any kernel depends on them."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tvm import tirx

from tvm_acl_fusion.graph.workload import Stage, Workload
from tvm_acl_fusion.relay_patterns.blocks import Expr
from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS, Resize, Shape
from tvm_acl_fusion.schedules.ops.dims import Dim, is_at_least, is_symbolic, known_divisor

TOO_LARGE = f"a tensor would be past the limit of {MAX_ELEMENTS:,} elements"


@dataclass(frozen=True)
class ShapeCheck:
    """Holds if its one size is `zero`, or `non-negative`, or if a tensor of its sizes `fits` int32 indices."""

    kind: Literal["zero", "non-negative", "fits"]
    sizes: Shape
    message: str = field(compare=False)
    is_assumption: bool = field(default=False, compare=False)  # the model is valid without it, but our code is not

    @property
    def holds_at_typical_size(self) -> bool:
        sizes = [size.typical if isinstance(size, Dim) else size for size in self.sizes]
        return {"zero": sizes[0] == 0, "non-negative": sizes[0] >= 0}.get(self.kind, math.prod(sizes) <= MAX_ELEMENTS)

    @property
    def condition(self) -> Expr:
        first, *others = (size.value for size in self.sizes if isinstance(size, Dim))
        if self.kind != "fits":
            return tirx.EQ(first, tirx.const(0, "int64")) if self.kind == "zero" else first >= 0

        def saturated(size: Expr) -> Expr:
            return tirx.min(tirx.max(size, 1), MAX_ELEMENTS + 1)

        product = functools.reduce(lambda total, size: saturated(total * saturated(size)), others, saturated(first))
        return product <= MAX_ELEMENTS // math.prod(max(size, 1) for size in self.sizes if not is_symbolic(size))


@dataclass
class ShapeProgram:
    """The arithmetic on sizes that a Relax module does not hold itself."""

    definitions: dict[tirx.Var, Expr] = field(default_factory=dict)  # of the symbols that are no polynomials of others
    checks: dict[str, list[ShapeCheck]] = field(default_factory=dict)  # by function, in the model's order


def kernel_checks(workload: Workload) -> Iterator[ShapeCheck]:
    """What the kernels count on, since they check nothing themselves."""
    infos = {tensor.name: tensor.info for tensor in workload.tensors}
    for unit in workload.stage(Stage.RUN):
        root = workload.groups[unit.groups[0]].root
        where = " ".join([root.op.name, *map(repr, root.origins[:1])])
        shapes = [x.buffer_shape for name in (*unit.inputs, *unit.outputs) if (x := infos[name]).is_symbolic]
        margins = [size for shape in shapes for size in shape]
        if isinstance(root.op, Resize):
            margins += [size - 1 for size in infos[root.tensors[0]].shape[1:3]]
        for margin in (margin for margin in margins if not is_at_least(margin, 0)):
            yield ShapeCheck("non-negative", (margin,), f"{where}: its input is too small")
        yield from (ShapeCheck("fits", shape, f"{where}: {TOO_LARGE}") for shape in shapes)


def without_implied(checks: Iterable[ShapeCheck]) -> list[ShapeCheck]:
    """Drops each check that an earlier one implies, or for `fits` any other one."""
    kept: dict[object, tuple[int, ShapeCheck]] = {}
    bounds: dict[Dim, int] = {}
    for check in checks:
        if check.kind == "fits":
            symbolic = [size // known_divisor(size) for size in check.sizes if is_symbolic(size)]
            key, factor = tuple(sorted(symbolic, key=repr)), math.prod(map(known_divisor, check.sizes))
            if factor > kept.get(key, (-1,))[0]:
                kept[key] = factor, check
            continue
        if check.kind == "non-negative":
            constant = check.sizes[0].terms.get((), 0)
            if bounds.get(varying := check.sizes[0] - constant, math.inf) <= constant:
                continue
            bounds[varying] = constant
        kept.setdefault(check, (0, check))
    return [check for _, check in kept.values()]
