"""Greedy non-maximum suppression. Each candidate is compared with the kept boxes a vector at a time."""

import functools
from collections.abc import Sequence

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Argument, let, loop, scratch, when, while_loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, adjacent, all_of, as_size, filled
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.host.builder import LANES, Variable, across_lanes, host_kernel
from tvm_acl_fusion.schedules.host.sorting import Sorter, sort_key
from tvm_acl_fusion.schedules.ops import TensorInfo


def _computed(value: Expr) -> Expr:
    return let(opaque(value))


def _corners_and_area(box: Sequence[Expr], is_centred: bool) -> list[Expr]:
    if is_centred:
        corners = [box[axis] + box[axis + 2] * half for half in (-0.5, 0.5) for axis in (0, 1)]
    else:
        corners = [pick(box[axis], box[axis + 2]) for pick in (tirx.min, tirx.max) for axis in (0, 1)]
    corners = list(map(_computed, corners))
    return [*corners, _computed(_computed(corners[2] - corners[0]) * _computed(corners[3] - corners[1]))]


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    sides = [_computed(tirx.min(a[axis + 2], b[axis + 2]) - tirx.max(a[axis], b[axis])) for axis in (0, 1)]
    shared = _computed(sides[0] * sides[1])
    union = _computed(_computed(a[4] + b[4]) - shared)
    return all_of(sides[0] > 0.0, sides[1] > 0.0, _computed(shared / union) > filled(threshold, LANES))


@functools.cache
def non_max_suppression(is_centred: bool, has_score_threshold: bool) -> tirx.PrimFunc:
    """`thresholds` are those of the overlap and of the score. The first `total` rows of `selected` are written."""

    def body(
        boxes: Argument,
        scores: Argument,
        thresholds: Argument,
        selected: Argument,
        total: Argument,
        **sizes: Expr,
    ) -> None:
        batch, classes, n, most = (sizes[name] for name in ("batch", "classes", "n", "most"))
        candidates, written = Sorter(n, "int32"), Variable("written")
        room = as_size(let(opaque(most + LANES), "room"), 1)
        kept = [scratch("kept", TensorInfo((room,))) for _ in range(5)]
        with loop(batch, "image") as image, loop(classes, "label") as label:
            candidates.count.value = 0
            with loop(n, "box") as box:
                score = scores[(image * classes + label) * n + box]
                with when(not has_score_threshold or score > thresholds[1]):
                    candidates.append(sort_key(score, descending=True), box)
            candidates.sort()
            nth, count = Variable("nth"), Variable("count")
            with while_loop(tirx.And(nth.value < candidates.count.value, count.value < most)):
                box = let(candidates.indices[nth.value], "box")
                own = _corners_and_area([boxes[(image * n + box) * 4 + i] for i in range(4)], is_centred)
                other, is_suppressed = Variable("other"), Variable("is_suppressed")
                with while_loop(tirx.And(other.value < count.value, is_suppressed.value < 1)):
                    others = [let(x[adjacent(other.value, LANES)]) for x in kept]
                    overlaps = _overlaps([filled(x, LANES) for x in own], others, thresholds[0])
                    is_suppressed.value = across_lanes("smax", overlaps.astype(f"int32x{LANES}"))
                    other.value += LANES
                with when(is_suppressed.value < 1):
                    for array, value in zip(kept, own, strict=True):
                        array[adjacent(count.value, LANES)] = filled(0, LANES)  # an empty box overlaps nothing
                        array[count.value] = value
                    for column, index in enumerate((image, label, box)):
                        selected[written.value * 3 + column] = index.astype("int64")
                    count.value += 1
                    written.value += 1
                nth.value += 1
        total[0] = written.value.astype("int64")

    tensors = {"boxes": "float32 batch n 4", "scores": "float32 batch classes n", "thresholds": "float32 2"}
    tensors |= {"selected": "int64 batch classes most 3", "total": "int64 1"}
    return host_kernel(f"nms{'_centred' * is_centred}{'_thresholded' * has_score_threshold}", tensors, body)
