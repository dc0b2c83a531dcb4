"""Runs one compiled library on one device, from any number of threads."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_acl_fusion.errors import InputError, TargetError
from tvm_acl_fusion.hardware.features import Requirements
from tvm_acl_fusion.runtime import ffi, shape_errors, tensors
from tvm_acl_fusion.runtime.builtins import BEST_FIT_ALLOCATOR
from tvm_acl_fusion.runtime.library import open_library
from tvm_acl_fusion.runtime.opencl.devices import find_device
from tvm_acl_fusion.runtime.signature import Signature, TensorSpec
from tvm_acl_fusion.runtime.threads import Caller, caller, thread_count

_free_pooled_memory = ffi.function("vm.builtin.memory_manager.clear")

Turn = Callable[[], contextlib.AbstractContextManager[None]]  # waits until a run's kernels may start


@dataclass(frozen=True)
class PrepackStep:
    """Makes one packed parameter by running a Prepare kernel on some weights, or with no kernel by copying one."""

    kernel: str | None
    weights: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    scalars: tuple[int, ...] = ()  # the kernel's arguments before the weights


class ExecutionContext:
    """Holds one thread's VM and input buffers. A VM is not thread-safe."""

    def __init__(self, library: ffi.Module, device: ffi.Device, signature: Signature) -> None:
        self.vm = ffi.virtual_machine(library, device, BEST_FIT_ALLOCATOR if signature.is_dynamic else None)
        self.main = self.vm["main"]
        self.input_buffers = [tensors.InputBuffer(spec, device) for spec in signature.inputs]


class Executor:
    def __init__(
        self,
        code: bytes,
        requirements: Requirements,
        signature: Signature,
        device: int | str | None,
        threads: int | None,
    ) -> None:
        requirements.check()
        if device is not None and not requirements.opencl:
            raise TargetError("device goes with an OpenCL target, and this model is compiled for a CPU")
        self.signature, self.threads, self.is_gpu = signature, thread_count(threads), requirements.opencl
        found = find_device(device) if self.is_gpu else None
        self.device = ffi.device(found.index if found else None)
        self.device_name = found.name if found else requirements.target
        self._library = open_library(code)
        self._contexts, self._all_outputs = threading.local(), range(len(signature.outputs))
        self._views = [i for i in self._all_outputs if i not in signature.owned_outputs]
        self._read = tensors.from_gpu if self.is_gpu else np.from_dlpack
        weakref.finalize(self, _free_pooled_memory).atexit = False

    def prepare(
        self, step: PrepackStep, weights: Callable[[int], ffi.Tensor], result: ffi.Tensor | None = None
    ) -> ffi.Tensor:
        """Runs a prepack step, into `result` if that is given. `weights` maps an index to a weight on the device."""
        with self._device_errors():
            inputs = [weights(index) for index in step.weights]
            if step.kernel is None:
                return inputs[0]
            with self._caller():
                result = ffi.empty(step.shape, step.dtype, self.device) if result is None else result
                self._library.get_function(step.kernel, query_imports=True)(*step.scalars, *inputs, result)
        return result

    def wait(self) -> None:
        """Blocks until the device is idle. A driver may report a failure only then."""
        with self._device_errors():
            ffi.sync(self.device)

    @contextlib.contextmanager
    def _device_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise TargetError(f"{self.device_name}: {error}") from error

    def context(self) -> ExecutionContext:
        """Returns the calling thread's execution context, which is created on first use."""
        try:
            context: ExecutionContext = self._contexts.own
        except AttributeError:
            context = self._contexts.own = self.new_context()
        return context

    def new_context(self) -> ExecutionContext:
        return ExecutionContext(self._library, self.device, self.signature)

    def _caller(self) -> Caller:
        own = caller()
        if own.threads != self.threads and not self.is_gpu:
            own.use_threads(self.threads)
        return own

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        params: Sequence[Any],
        out: Sequence[Any] | None,
        turn: Turn | None = None,
    ) -> list[Any]:
        inputs = [tensors.checked(spec, given) for spec, given in ordered_feeds(self.signature, feeds)]
        if self.signature.is_dynamic:
            tensors.check_free_dimensions(self.signature.inputs, inputs)
        wanted = self._positions(names) if names else self._all_outputs
        targets = None if out is None else self._targets(out, wanted)
        try:
            with self._caller():
                context = self.context()
                if turn:
                    outputs = self._overlapped(context, inputs, params, wanted, targets, turn)
                else:
                    results = self._compute(
                        context, map(tensors.InputBuffer.bind, context.input_buffers, inputs), params
                    )
                    outputs = self._deliver(results, wanted, targets)
        except RuntimeError as error:  # as `_device_errors` does, without its cost in every call
            if failed := shape_errors.decode(error, self._shapes_note(inputs)):
                raise failed from None
            raise TargetError(f"{self.device_name}: {error}") from error
        return outputs if out is None else list(out)

    def _compute(self, context: ExecutionContext, inputs: Iterable[Any], params: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = context.main(*inputs, *params)
        if self.signature.checks:
            self._raise_failed_check(results[len(self._all_outputs)])
        if self._views:
            return [ffi.clone(x, self.device) if i in self._views else x for i, x in enumerate(results)]
        return results

    def _deliver(
        self, results: Sequence[Any], wanted: Sequence[int], targets: Sequence[tensors.Value] | None
    ) -> list[Any]:
        if targets is None:
            return [self._read(results[i]) for i in wanted]
        if self.signature.is_dynamic:
            for i, target in zip(wanted, targets, strict=True):
                tensors.checked(replace(self.signature.outputs[i], shape=tuple(results[i].shape)), target, "output")
        for i, target in zip(wanted, targets, strict=True):
            tensors.write_into(target, results[i])
        if self.is_gpu:
            ffi.sync(self.device)
        return list(targets)

    def _overlapped(
        self,
        context: ExecutionContext,
        inputs: Sequence[tensors.Value],
        params: Sequence[Any],
        wanted: Sequence[int],
        targets: Sequence[tensors.Value] | None,
        turn: Turn,
    ) -> list[Any]:
        """Transfers on queues of their own, beside the kernels of other runs."""
        with tensors.on_queue(self.device, tensors.UPLOADS):
            bound = list(map(tensors.InputBuffer.bind, context.input_buffers, inputs))
        with turn():
            results = self._compute(context, bound, params)
            ffi.sync(self.device)
        with tensors.on_queue(self.device, tensors.DOWNLOADS):
            return self._deliver(results, wanted, targets)

    def _shapes_note(self, inputs: Sequence[tensors.Value]) -> str:
        free = [
            (spec, tuple(x.shape)) for spec, x in zip(self.signature.inputs, inputs, strict=True) if not spec.is_static
        ]
        given, fitting = {spec.name: shape for spec, shape in free}, {spec.name: spec.typical for spec, _ in free}
        hint = f", and {fitting} would fit" if all(fitting.values()) and fitting != given else ""
        return f"; the inputs' shapes are {given}{hint}" if free else ""

    def _raise_failed_check(self, flags: ffi.Tensor) -> None:
        if (failed := self._read(flags)).any():
            raise InputError(self.signature.checks[failed.argmax()])  # later failures may follow from the first

    def _positions(self, names: Sequence[str]) -> Sequence[int]:
        known = [spec.name for spec in self.signature.outputs]
        if isinstance(names, str) or not set(names) <= set(known):
            raise InputError(f"the output names must be None or a list from {known}, not {names!r}")
        return [known.index(name) for name in names]

    def _targets(self, out: Sequence[Any], wanted: Sequence[int]) -> list[tensors.Value]:
        if not isinstance(out, list | tuple) or len(out) != len(wanted):
            raise InputError(f"out must be a list of {len(wanted)} tensor(s), one for each output")
        targets = []
        for i, given in zip(wanted, out, strict=True):
            spec = self.signature.outputs[i]
            targets.append(target := tensors.checked(spec, given, "output"))
            if not isinstance(target, np.ndarray):
                tensors.check_device(spec.name, target, self.device)
            elif not target.flags.writeable:
                raise InputError(f"the array for the output {spec.name!r} is read-only")
        return targets


def ordered_feeds(signature: Signature, feeds: Mapping[str, Any]) -> list[tuple[TensorSpec, Any]]:
    try:
        pairs = [(spec, feeds[spec.name]) for spec in signature.inputs]
        if len(feeds) == len(pairs):
            return pairs
    except (KeyError, TypeError, IndexError):
        pass
    names = [spec.name for spec in signature.inputs]
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs must be a dict with the keys {names}, not {type(feeds).__name__}")
    problems = [f"the input {name!r} is missing" for name in names if name not in feeds]
    folded = "is compiled in as its initializer: to feed it, name it in `shapes` when compiling"
    problems += [
        f"the input {name!r} {folded}" if name in signature.constant_inputs else f"there is no input {name!r}"
        for name in feeds
        if name not in names
    ]
    raise InputError(f"{', and '.join(problems)}; the inputs are {names}")
