"""A stable merge sort, and TopK and Unique on top of it."""

import functools

import numpy as np
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Argument, if_else, let, loop, scratch, when, while_loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, adjacent, as_size, filled, lanes_of
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import convert, typed_like
from tvm_acl_fusion.schedules.host.builder import LANES, Variable, across_lanes, host_kernel, steps
from tvm_acl_fusion.schedules.ops import TensorInfo


def key_type(dtype: str) -> str:
    return "int64" if dtype.endswith("64") or dtype == "uint32" else "int32"


def sort_key(value: Expr, descending: bool = False) -> Expr:
    """A signed integer in the same order as the value. The zeros are equal, and NaN is above infinity."""
    dtype, lanes = str(value.ty.dtype.with_lanes(1)), lanes_of(value)
    signed = key_type(dtype)
    limits = np.iinfo(signed)
    if dtype.startswith("float"):
        bits, infinity = tirx.reinterpret(typed_like(value, signed), value), int(np.array(np.inf, dtype).view(signed))
        size = bits & filled(limits.max, lanes, signed)
        key = tirx.Select(bits < 0, filled(0, lanes, signed) - size, size)
        key = tirx.Select(size > filled(infinity, lanes, signed), filled(infinity + 1, lanes, signed), key)
    else:
        key = convert(value, signed)
        key = key ^ filled(limits.min, lanes, signed) if dtype == "uint64" else key
    return opaque(~key if descending else key)


class Sorter:
    """A list of up to `capacity` (key, index) pairs."""

    def __init__(self, capacity: Expr, dtype: str) -> None:
        size = as_size(let(opaque(tirx.max(capacity, 1).astype("int64")), "capacity"), 1)
        self.keys, self._spare_keys = (scratch("keys", TensorInfo((size,), dtype)) for _ in range(2))
        self.indices, self._spare_indices = (scratch("indices", TensorInfo((size,), "int32")) for _ in range(2))
        self.count = Variable("count")

    def append(self, key: Expr, index: Expr, condition: Expr = None) -> None:
        """Without a branch, so there must be room even if the condition fails."""
        count = let(self.count.value, "end")
        self.keys[count], self.indices[count] = key, index
        self.count.value = count + (1 if condition is None else condition.astype("int32"))

    def sort(self) -> None:
        """Each round merges into the spare arrays and back."""
        lists = (self.keys, self.indices), (self._spare_keys, self._spare_indices)
        count, width = let(self.count.value, "total"), Variable("width", 1)
        with while_loop(width.value < count):
            for source, target in (lists, lists[::-1]):
                run = let(width.value, "run")
                self._merge_runs(source, target, count, run)
                width.value = run + tirx.min(run, count - run)

    @staticmethod
    def _merge_runs(source: tuple[Argument, ...], target: tuple[Argument, ...], count: Expr, run: Expr) -> None:
        (keys, _), pairs = source, list(zip(source, target, strict=True))
        with steps("start", 0, count, run + tirx.min(run, count - run)) as start:
            middle = let(opaque(start + tirx.min(run, count - start)), "middle")
            end = let(opaque(middle + tirx.min(run, count - middle)), "stop")
            left, right = Variable("left", start), Variable("right", middle)
            with while_loop(tirx.And(left.value < middle, right.value < end)):
                i, j = let(left.value, "i"), let(right.value, "j")
                from_right = let(opaque((keys[j] < keys[i]).astype("int32")), "from_right")
                for old, new in pairs:
                    new[i + j - middle] = old[i + from_right * (j - i)]
                left.value, right.value = i + 1 - from_right, j + from_right
            i, j = let(left.value, "i"), let(right.value, "j")
            first = let(opaque(tirx.Select(i < middle, i, j)), "first")
            with loop(middle - i + end - j, "rest") as nth:
                for old, new in pairs:
                    new[i + j - middle + nth] = old[first + nth]


@functools.cache
def top_k(dtype: str, largest: bool) -> tirx.PrimFunc:
    """Collects the elements that beat the k-th best so far, and sorts them whenever there are about 2k."""

    def select(source: Argument, values: Argument, indices: Argument, row: Expr, n: Expr, k: Expr) -> None:
        enough = let(opaque(k + tirx.min(k + LANES, n - k)), "enough")
        found = Sorter(enough + LANES, key_type(dtype))
        bound, is_bounded = Variable("bound", 0, key_type(dtype)), Variable("is_bounded")
        with steps("first", 0, n, LANES) as first:
            start, is_wanted = row * n + first, Variable("is_wanted", 1)
            with when(tirx.And(is_bounded.value > 0, n - first >= LANES)):
                best = across_lanes("smin", sort_key(source[adjacent(start, LANES)], largest))
                is_wanted.value = (best < bound.value).astype("int32")
            with when(is_wanted.value > 0), loop(tirx.min(LANES, n - first), "lane") as lane:
                key = let(sort_key(source[start + lane], largest), "key")
                found.append(key, first + lane, tirx.Or(is_bounded.value < 1, key < bound.value))
            with when(tirx.Or(found.count.value >= enough, n - first <= LANES)):
                found.sort()
                found.count.value, bound.value, is_bounded.value = k, found.keys[k - 1], 1
        with loop(k, "nth") as nth:
            indices[row * k + nth] = found.indices[nth].astype("int64")
            values[row * k + nth] = source[row * n + found.indices[nth]]

    def body(rows: Expr, **others: Expr) -> None:
        with when(others["k"] > 0):
            for is_parallel in if_else(rows > 1):
                with loop(rows, "row", parallel=is_parallel) as row:
                    select(row=row, **others)

    tensors = {"source": f"{dtype} rows n", "values": f"{dtype} rows k", "indices": "int64 rows k"}
    return host_kernel(f"top_k_{'largest' if largest else 'smallest'}_{dtype}", tensors, body)


@functools.cache
def unique(dtype: str) -> tirx.PrimFunc:
    """Finds the distinct rows in ascending order: where each is first, which one each row is, and their counts."""

    def body(
        source: Argument, firsts: Argument, inverse: Argument, counts: Argument, total: Argument, n: Expr, width: Expr
    ) -> None:
        rows, zero = Sorter(n, key_type(dtype)), tirx.const(0, "int64")

        def key(nth: Expr, column: Expr) -> Expr:
            return sort_key(source[rows.indices[nth] * width + column])

        with loop(n, "row") as row:
            rows.append(filled(0, 1, key_type(dtype)), row)
        with loop(width, "column") as column:  # the sort is stable, so the last column goes first
            with loop(n, "nth") as nth:
                rows.keys[nth] = key(nth, width - 1 - column)
            rows.sort()
        distinct = Variable("distinct")
        with loop(n, "nth") as nth:
            is_new = Variable("is_new", (nth < 1).astype("int32"))
            with when(nth > 0), loop(width, "column") as column, when(tirx.NE(key(nth, column), key(nth - 1, column))):
                is_new.value = 1
            with when(is_new.value > 0):
                firsts[distinct.value], counts[distinct.value] = rows.indices[nth].astype("int64"), zero
                distinct.value += 1
            inverse[rows.indices[nth]] = distinct.value.astype("int64") - 1
            counts[distinct.value - 1] += 1
        total[0] = distinct.value.astype("int64")

    tensors = {"source": f"{dtype} n width", **dict.fromkeys(("firsts", "inverse", "counts"), "int64 n")}
    return host_kernel(f"unique_{dtype}", tensors | {"total": "int64 1"}, body)
