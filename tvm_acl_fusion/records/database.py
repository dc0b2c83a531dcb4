"""Looks up the best config for a problem among the tuning records of one device."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_acl_fusion.errors import RecordsWarning
from tvm_acl_fusion.records import record_file
from tvm_acl_fusion.records.record_file import History, Record, RecordsPath, Status, key_of, text_of_link
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import Target
from tvm_acl_fusion.schedules.registry import Choice


@dataclass(frozen=True)
class BestConfigs:
    records: Mapping[str, list[Record]] = field(default_factory=dict)  # by problem; those that decide what is kept
    target: Target | None = None
    device: str | None = None
    other_devices: tuple[str, ...] = ()

    def __call__(self, problem: Problem) -> Choice | None:
        """A layer that reads a slice of channels in place can use the records of one that reads a whole buffer."""
        unsliced = replace(problem, inputs=tuple(replace(info, view=None) for info in problem.inputs))
        records = self.records.get(key_of([problem])) or self.records.get(key_of([unsliced]))
        return next(iter(History(problem, self.target, records).kept()), None) if records and self.target else None

    def link(self, producer: Problem, consumer: Problem) -> bool | None:
        """Whether two layers were last measured to be faster as one kernel, if a record says."""
        answers, kept = {text_of_link(fused): fused for fused in (False, True)}, list[str]()
        for record in self.records.get(key_of([producer, consumer]), ()) if self.records else ():
            kept = [text for text in kept if text != record.choices]
            kept += [record.choices] * (record.status is Status.KEPT and record.choices in answers)
        return answers[kept[-1]] if kept else None

    @property
    def is_for_other_devices(self) -> bool:
        return bool(self.other_devices) and self.device is None

    def summary(self, applied: Iterable[Problem]) -> dict[str, Any]:
        count = len({key_of([problem]) for problem in applied})
        return {"applied": count, "device": self.device, "other_devices": list(self.other_devices)}


def load_best_configs(path: RecordsPath | None, name: str, wanted: str | None, target: Target) -> BestConfigs:
    """Reads the records for the target with this name. With no `wanted` device, it takes the last one tuned."""
    if path is None:
        return BestConfigs()
    found = record_file.read(path)
    sources = list(dict.fromkeys((record.target, record.device) for record in reversed(found)))
    fitting = [device for other, device in sources if other == name and wanted in (None, device)]
    chosen = name if name in fitting else next(iter(fitting), None)
    others = [source for source in sources if source != (name, chosen)]
    names = tuple(sorted(other if other == device else f"{other} on {device}" for other, device in others))
    if chosen is None:
        if names:
            warnings.warn(
                f"the records in {path} were made for another device ({', '.join(names)}), "
                f"not for {wanted or name}, so none is applied",
                RecordsWarning,
                stacklevel=4,
            )
        return BestConfigs(other_devices=names)
    decisive = [record for record in found if record.status is not Status.TRIED]
    return BestConfigs(record_file.by_problem(decisive, name, chosen), target, chosen, names)
