"""Tries layers both as one kernel and apart, inside the whole model, since that is where launches and caches count."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tvm_acl_fusion.graph.workload import Workload
from tvm_acl_fusion.records.record_file import key_of
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.tuning.model_timing import ModelTiming

_CLEAR_GAIN = 0.96  # one kernel differs by about 4% between two loads of a model

Trial = tuple[CompiledModel, ModelTiming]


class LinkGain(NamedTuple):
    fused: bool
    ratio: float  # the time of the layers around it over their time before


def link_keys(regions: Sequence[Workload]) -> dict[int, str]:
    """The key of each link's records, by the position of its second group in the plan."""
    starts = itertools.accumulate((len(region.groups) for region in regions), initial=0)
    return {
        start + link.consumer: key_of(link.problems)
        for start, region in zip(starts, regions, strict=False)
        for link in region.links
    }


def _launches(model: CompiledModel, groups: Sequence[int]) -> set[str]:
    return {x["name"] for index in groups for x in model.plan["groups"][index]["kernels"] if x["stage"] == "run"}


def _is_fused(model: CompiledModel, consumer: int) -> bool:
    return not _launches(model, [consumer - 1]).isdisjoint(_launches(model, [consumer]))


def _seconds(trial: Trial, groups: range, launch_seconds: float) -> float:
    model, timing = trial
    return sum(timing.groups[index] for index in groups) + launch_seconds * len(_launches(model, groups))


def _pieces(models: Sequence[CompiledModel], keys: Mapping[int, str]) -> Iterator[range]:
    """The shortest runs of groups that share no kernel with any other group, in any of the models."""
    joined = {index for index in keys if any(_is_fused(model, index) for model in models)}
    cuts = [index for index in range(len(models[0].plan["groups"]) + 1) if index not in joined]
    return (range(start, stop) for start, stop in itertools.pairwise(cuts) if stop - start > 1)


def faster_links(current: Trial, others: Sequence[Trial], keys: Mapping[int, str]) -> dict[str, LinkGain]:
    """Takes each piece of the model from the trial in which it is clearly fastest, the largest gains first."""
    launch_seconds, found = current[1].launch_seconds, []
    for other in others:
        for piece in _pieces([current[0], other[0]], keys):
            before, after = (_seconds(trial, piece, launch_seconds) for trial in (current, other))
            fused = {index: _is_fused(other[0], index) for index in piece[1:]}
            if 0 < after < before * _CLEAR_GAIN and any(_is_fused(current[0], i) != x for i, x in fused.items()):
                ends = {index: False for index in (piece.start, piece.stop) if index in keys}
                found.append((before - after, after / before, ends | fused))
    gains: dict[str, LinkGain] = {}
    for _, ratio, links in sorted(found, key=lambda entry: -entry[0]):
        # Equal layers elsewhere in the model share a record.
        if all(gains[keys[index]].fused == fused for index, fused in links.items() if keys[index] in gains):
            gains = {keys[index]: LinkGain(fused, ratio) for index, fused in links.items()} | gains
    return gains
