"""Single passes in which each step depends on those before: compaction, scatters and running totals."""

import functools

from tvm import tirx

from tvm_acl_fusion.schedules.codegen import intrinsics
from tvm_acl_fusion.schedules.codegen.builder import Argument, let, loop, run
from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.host.builder import Variable, host_kernel


def _combine(kind: str, a: Expr, b: Expr) -> Expr:
    """The `add`, `mul`, `max` or `min`. Integers wrap, and NaN propagates."""
    if str(a.ty.dtype).startswith("float"):
        return {"add": tirx.Add, "mul": tirx.Mul, "max": intrinsics.maximum, "min": intrinsics.minimum}[kind](a, b)
    return getattr(tirx, kind)(a, b) if kind in ("max", "min") else intrinsics.wrapping(kind, a, b)


@functools.cache
def true_positions() -> tirx.PrimFunc:
    """The first `total` of the `positions` are those of the true flags."""

    def body(flags: Argument, positions: Argument, total: Argument, n: Expr) -> None:
        count = Variable("count")
        with loop(n, "position") as position:
            positions[count.value] = position.astype("int64")
            count.value += flags[position].astype("int32")
        total[0] = count.value.astype("int64")

    return host_kernel("true_positions", {"flags": "bool n", "positions": "int64 n", "total": "int64 1"}, body)


@functools.cache
def scatter(dtype: str, reduction: str) -> tirx.PrimFunc:
    """Applies the updates in order. Each target must be a row of the source."""

    def body(
        source: Argument, targets: Argument, updates: Argument, result: Argument, rows: Expr, width: Expr, n: Expr
    ) -> None:
        with loop(rows * width, "position") as position:
            result[position] = source[position]
        with loop(tirx.Select(rows > 0, n, 0), "nth") as nth:
            start = let(targets[nth].astype("int32") * width, "start")
            with loop(width, "column") as column:
                update = updates[nth * width + column]
                result[start + column] = (
                    update if reduction == "none" else _combine(reduction, result[start + column], update)
                )

    tensors = {"source": f"{dtype} rows width", "targets": "int64 n", "updates": f"{dtype} n width"}
    return host_kernel(f"scatter_{reduction}_{dtype}", tensors | {"result": f"{dtype} rows width"}, body)


@functools.cache
def running_total(dtype: str, kind: str, is_exclusive: bool, is_reversed: bool) -> tirx.PrimFunc:
    """Along the middle axis. Floats are accumulated in float64, so that a long sum does not drift."""

    def body(source: Argument, result: Argument, outer: Expr, n: Expr, inner: Expr) -> None:
        wide = "float64" if dtype == "float32" else dtype
        with loop(outer, "row") as row, loop(inner, "column") as column:
            total = Variable("total", int(kind == "mul"), wide)
            with loop(n, "nth") as nth:
                offset = (row * n + (n - 1 - nth if is_reversed else nth)) * inner + column
                before = let(total.value, "before")
                total.value = _combine(kind, before, source[offset].astype(wide))
                result[offset] = (before if is_exclusive else total.value).astype(dtype)

    name = f"running_{kind}{'_exclusive' * is_exclusive}{'_reversed' * is_reversed}_{dtype}"
    return host_kernel(name, dict.fromkeys(("source", "result"), f"{dtype} outer n inner"), body)


@functools.cache
def random_words() -> tirx.PrimFunc:
    """New ones in each run, also after a fork."""

    def body(words: Argument, n: Expr) -> None:
        run(tirx.call_extern("int32", "getentropy", words.address(0), n.astype("int64") * 4))

    return host_kernel("random_words", {"words": "uint32 n"}, body)
