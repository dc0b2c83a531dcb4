"""Compiles and runs the workload of a hand-built graph."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.parameters import PackedParameters
from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.graph.workload import Workload
from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.executor import Executor
from tvm_acl_fusion.runtime.signature import Signature, TensorSpec
from tvm_acl_fusion.runtime.threads import caller


class _Runner:
    def __init__(self, workload: "RunnableWorkload") -> None:
        graph, compilation = workload.graph, replace(workload.compilation, parameters=PackedParameters())
        compilation.regions = [workload]
        names = {buffer.value: name for name, buffer in reversed(list(graph.buffers.items()))}
        self.specs = {name: TensorSpec(name, info.shape, info.dtype) for name, info in graph.tensors.items()}
        inputs = tuple(self.specs[names[variable]] for variable in compilation.module["main"].params)
        outputs = tuple(self.specs[name] for name in workload.outputs)
        signature = Signature(inputs, outputs, owned_outputs=tuple(range(len(outputs))))
        library, machine = compilation.run(first="call_kernels").library, compilation.options.machine
        self.executor = Executor(library, machine.requirements, signature, workload.device, workload.threads)
        self.steps, self.weight_names = compilation.parameters.steps, [names[x] for x in compilation.parameters.weights]
        self.packed: list[Any] = [None] * len(self.steps)
        self.replacing = threading.Lock()
        self.replace({})

    def replace(self, given: Mapping[str, Any]) -> list[Any]:
        """Prepares what depends on these weights. Runs in flight keep the parameters that they started with."""
        new = {
            index: tensors.copy_to(self.executor.device, tensors.checked(self.specs[name], given[name]))
            for index, name in enumerate(self.weight_names)
            if name in given
        }
        with caller(), self.replacing:
            self.packed = packed = [
                self.executor.prepare(step, new.__getitem__)
                if set(step.weights) <= set(new) and (step.weights or old is None)
                else old
                for step, old in zip(self.steps, self.packed, strict=True)
            ]
        return packed

    def run(self, feeds: Mapping[str, Any], out: Sequence[Any] | None) -> list[Any]:
        given = {name: feeds[name] for name in self.weight_names if name in feeds}
        packed = self.replace(given) if given else self.packed
        for step, tensor in zip(self.steps, packed, strict=True):
            if tensor is None:
                raise InputError(f"the weights {self.weight_names[step.weights[0]]!r} have not been given yet")
        return self.executor.run(None, {name: value for name, value in feeds.items() if name not in given}, packed, out)


@dataclass(frozen=True)
class RunnableWorkload(Workload):
    """A workload that compiles itself when it first runs."""

    outputs: tuple[str, ...]
    compilation: Compilation = field(compare=False, repr=False)
    device: int | str | None = field(compare=False, repr=False)
    threads: int | None = field(compare=False, repr=False)

    @cached_property
    def _runner(self) -> _Runner:
        return _Runner(self)

    def prepare(self, weights: Mapping[str, Any]) -> None:
        """Takes a copy of these weights, and runs the Prepare units that read them."""
        if unknown := set(weights) - set(self._runner.weight_names):
            raise InputError(
                f"{', '.join(map(repr, sorted(unknown)))} are not among the weights {self._runner.weight_names}"
            )
        self._runner.replace(weights)

    def run(self, feeds: Mapping[str, Any], out: Sequence[Any] | None = None) -> list[Any]:
        """The outputs, in the order of their operators. Weights among `feeds` go to `prepare` first."""
        return self._runner.run(feeds, out)

    def source(self) -> str:
        """The kernels: OpenCL C for a GPU, and TIR for a CPU."""
        return codegen.source_of([unit.kernel for unit in self.units], self.compilation.options.machine)
