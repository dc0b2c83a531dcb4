"""Extracts a model's tuning tasks: one for each distinct conv or matmul, with its search space and test inputs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvm_acl_fusion.graph.lowering import lower
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.graph.workload import Stage, Workload, WorkloadTensor
from tvm_acl_fusion.precision import LIMITS
from tvm_acl_fusion.records.record_file import History, Record, key_of
from tvm_acl_fusion.relay_patterns.blocks import data_of, is_constant
from tvm_acl_fusion.rpc.measurement import Operand, Program
from tvm_acl_fusion.runtime.profile import KernelTime
from tvm_acl_fusion.schedules.codegen.contraction import contraction_of
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import Target
from tvm_acl_fusion.schedules.registry import Choice, search_space
from tvm_acl_fusion.tuning.search import Measurement

_QUANTIZED_STD = 40  # of random quantised values: three standard deviations on each side span the 8-bit range


@dataclass(eq=False)
class TuningTask:
    """Stands for all the groups that have one root problem. It is measured with the first group's epilogue."""

    problem: Problem
    model: Workload = field(repr=False)  # lowered with no records
    history: History = field(repr=False)
    group: OperatorGraph = field(repr=False)  # the first
    groups: list[int] = field(default_factory=list)  # by their positions in the plan
    seconds: float = 0  # of all its groups, inside the model, with its best so far
    in_flight: set[Choice] = field(default_factory=set)  # being built or measured
    measurements: list[Measurement] = field(default_factory=list)  # of this run
    programs: dict[Choice, Program] = field(default_factory=dict, repr=False)  # built, and may be measured again
    final_rounds: int = 0  # batches with no new candidate
    is_visited: bool = False
    is_done: bool = False

    @cached_property
    def key(self) -> str:
        return key_of([self.problem])

    def __str__(self) -> str:
        assert self.problem.op
        source, weights, output = (
            "×".join(str(typical(n)) for n in x.shape) for x in [*self.problem.inputs, self.problem.output]
        )
        return f"{self.problem.op.name} {source} by {weights} → {output}"

    @property
    def trials(self) -> int:
        return len(self.history.latest) + len(self.in_flight)

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def default(self) -> Choice:
        assert self.group.choice
        return self.group.choice

    @property
    def best(self) -> Choice:
        """Returns the choice that a compilation with the records would take."""
        return next(iter(self.history.kept()), self.default)

    @cached_property
    def space(self) -> list[Choice]:
        return search_space(self.problem, self.target)

    def workload(self, choice: Choice) -> Workload:
        """Its outputs fill buffers of their own, so that all of each can be compared."""
        graph = self.model.graph
        tensors = {**graph.tensors, **{name: graph.tensors[name].dense for name in self.outputs}}
        return lower(replace(graph, steps=[replace(self.group, choice=choice)], tensors=tensors), self.target)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.group.outputs

    @cached_property
    def operands(self) -> list[Operand]:
        workload = self.workload(self.default)
        written = {name for unit in workload.units for name in unit.outputs}
        return [self._operand(x) for x in workload.tensors if x.name not in written]

    def _operand(self, tensor: WorkloadTensor) -> Operand:
        """Describes a random input, scaled so that float sums are near 1, where activations do not distort errors.

        Integer sums need the model's own scales and biases to land inside the quantised range.
        """
        info, source = tensor.info, self.model.graph.buffers[tensor.name].value
        operand = Operand(tensor.name, info.typical_shape, info.dtype, tensor.lifetime is not None)
        is_weights = tensor.name == self.group.root.tensors[1]
        if self.problem.inputs[1].quantization and is_constant(source):
            values = data_of(source)
            if is_weights:
                return replace(operand, scale=float(np.sqrt(np.square(values, dtype=np.float32).mean())))
            return replace(operand, values=values.reshape(info.buffer_shape))
        if info.quantization:
            return replace(operand, scale=_QUANTIZED_STD, center=info.quantization.zero)
        if self.problem.inputs[1].quantization and tensor.name == self.group.root.tensors[0]:
            return replace(operand, scale=_QUANTIZED_STD)  # centred values that TVM's own lowering left in float32
        gemm = contraction_of(self.problem)
        return replace(operand, scale=1 / math.sqrt(typical(gemm.taps * gemm.k))) if is_weights else operand

    def _arithmetic(self, choice: Choice) -> tuple[object, ...]:
        """What decides a choice's rounding. On a GPU, k0 is the number of products in a sum of halves."""
        fields = choice.fields(self.target)
        return choice.algorithm.method, fields["dot"], fields["dot"] == FLOAT16.name and fields.get("k0")

    def tolerance(self, choice: Choice, precision: str) -> float:
        """Returns how far a choice's outputs may be from the default's, beyond one ULP of their type."""
        is_alike = self._arithmetic(choice) == self._arithmetic(self.default)
        limit = LIMITS["fp32" if is_alike else precision]
        rounds = any(node.op.name in ("round", "quantize") for node in self.group.nodes)
        # One quantisation step may reach the output scaled, or as a float.
        return max(limit, 1 / _QUANTIZED_STD) if rounds else limit


def program_of(workload: Workload, library: bytes, tolerance: float) -> Program:
    written = {name for unit in workload.units for name in unit.outputs}
    buffers = [(x.name, x.info.typical_shape, x.info.dtype) for x in workload.tensors if x.name in written]
    prepare, run = (
        [
            (unit.kernel.name, (*map(typical, unit.scalars), *unit.inputs, *unit.outputs))
            for unit in workload.stage(stage)
        ]
        for stage in (Stage.PREPARE, Stage.RUN)
    )
    return Program(library, buffers, prepare, run, tolerance)


def _is_measurable(problem: Problem) -> bool:
    """The typical values of sizes that depend on data are guesses, which need not fit together."""
    typical_problem = problem.at_typical_size()
    output = problem.op and problem.op.infer(typical_problem.inputs)
    is_consistent = isinstance(output, TensorInfo) and output.shape == typical_problem.output.shape
    return is_consistent or typical_problem == problem


def extract_tasks(regions: Sequence[Workload], records: Mapping[str, list[Record]]) -> list[TuningTask]:
    tasks: dict[str, TuningTask] = {}
    for index, (model, group) in enumerate((region, group) for region in regions for group in region.graph.groups):
        if group.root.op.has_weights and _is_measurable(problem := group.problem(model.graph.tensors)):
            if (key := key_of([problem])) not in tasks:
                tasks[key] = TuningTask(problem, model, History(problem, model.target, records.get(key, ())), group)
            tasks[key].groups.append(index)
    return list(tasks.values())


def group_seconds(plan: Mapping[str, Any], times: Iterable[KernelTime]) -> list[float]:
    """Returns each group's time in a profile: the sum over its kernels. The groups of a chain share it equally."""
    seconds = {kernel.id: kernel.seconds for kernel in times}
    names = [[kernel["name"] for kernel in group["kernels"]] for group in plan["groups"]]
    sharers = Counter(name for own in names for name in own)
    return [sum(seconds.get(name, 0) / sharers[name] for name in own) for own in names]


def task_seconds(tasks: Sequence[TuningTask], by_group: Sequence[float]) -> list[float]:
    return [sum(by_group[index] for index in task.groups) for task in tasks]
