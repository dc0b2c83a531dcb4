"""The way to run a model from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm

from tvm_acl_fusion.api.async_runs import AsyncRuns
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.precision import check_precision, precision_of
from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled
from tvm_acl_fusion.runtime.executor import Turn
from tvm_acl_fusion.runtime.loaded import LoadedModel
from tvm_acl_fusion.runtime.opencl.devices import find_device
from tvm_acl_fusion.runtime.shape_errors import BrokenAssumption
from tvm_acl_fusion.runtime.signature import ModelMetadata, Shapes, TensorSpec
from tvm_acl_fusion.runtime.threads import thread_count

if TYPE_CHECKING:
    from tvm_acl_fusion.api import variants


class InferenceSession:
    """Runs an ONNX model (a path, bytes or a ModelProto) or a compiled one, as ONNX Runtime's session does.

    A compiled model brings its own target. An ONNX model is compiled now, once for all sizes of its free
    dimensions. Only if those cannot stay free is it compiled for each new shape.
    Any number of threads may call `run` at once.
    """

    def __init__(
        self,
        model: Any,
        target: Any = None,
        shapes: Shapes | None = None,
        precision: str | None = None,
        records: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        *,
        device: int | str | None = None,
        host: Any = None,
        typical_shapes: Shapes | None = None,
        progress: Callable[[str], object] = lambda step: None,
    ) -> None:
        check_precision(precision)
        thread_count(threads)
        self._model: LoadedModel | None = None
        self._variants: variants.Variants | None = None
        self._background: dict[int, AsyncRuns] = {}
        self._device_choice = device

        given = model if isinstance(model, CompiledModel) else None

        def load(compiled: CompiledModel, siblings: Iterable[LoadedModel] | None = None) -> LoadedModel:
            progress("Preparing the weights")
            return LoadedModel(compiled, device, threads, compiled is not given, siblings)

        if given or is_compiled(model):
            compiled = given or CompiledModel.load(model)
            check_settings(compiled, target, shapes, precision, host, records, typical_shapes)
            self._signature, self._is_gpu = compiled.signature, compiled.requirements.opencl
            self._model = load(compiled)
            return

        # Only now, because a board has neither onnx nor TVM's compiler.
        from tvm_acl_fusion.api.variants import Variants
        from tvm_acl_fusion.compiler.model import OnnxModel
        from tvm_acl_fusion.compiler.options import resolve_options

        options = resolve_options(
            "cpu" if target is None else target,
            host,
            device,
            precision,
            records,
            progress,
            typical_shapes=typical_shapes,
        )
        source = OnnxModel(model, shapes, options)
        self._signature, self._is_gpu = source.signature, options.machine.is_gpu
        others = Variants(source, load)
        main = others.compile_with_free_dimensions()
        if source.overridable or not all(spec.is_static for spec in self._signature.inputs):
            self._variants = others
            source.keep_for_later(in_memory=main is None)
        del source, others  # frees the ONNX model before the weights are packed
        if main:
            self._signature, self._model = (
                main.signature,
                self._variants.load_main(main) if self._variants else load(main),
            )

    def get_inputs(self) -> list[TensorSpec]:
        return list(self._signature.inputs)

    def get_overridable_initializers(self) -> list[TensorSpec]:
        """The inputs that may be fed, but need not be."""
        return list(self._variants.overridable.values()) if self._variants else []

    def get_outputs(self) -> list[TensorSpec]:
        return list(self._signature.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    @property
    def device(self) -> tvm.runtime.Device:
        """Where to make tensors that `run` can use with no copy through the host."""
        return tvm.opencl(find_device(self._device_choice).index) if self._is_gpu else tvm.cpu()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, out: Sequence[Any] | None = None
    ) -> list[Any]:
        """The named outputs, or with None all of them, as new NumPy arrays or written into `out`."""
        return self._run(output_names, input_feed, out)

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], out: Sequence[Any] | None, turn: Turn | None = None
    ) -> list[Any]:
        model = self._model if self._model and not self._variants else self.loaded(feeds)
        try:
            return model.executor.run(names, feeds, model.packed_params, out, turn)
        except BrokenAssumption as broken:
            if not self._variants:
                raise
            try:
                model = self._variants.for_feeds(feeds, is_fixed=True)
            except InputError:
                raise broken from None
            self._variants.log_once(broken)
        return model.executor.run(names, feeds, model.packed_params, out, turn)

    def run_async(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, out: Sequence[Any] | None = None
    ) -> Future[list[Any]]:
        """Queues a run on the session's own threads. Leave the tensors alone until the future is done."""
        # By process, because a forked child has none of its parent's threads.
        if (process := os.getpid()) not in self._background:
            self._background.setdefault(process, AsyncRuns(self._is_gpu))  # threads may race here
        feeds = dict(input_feed)
        return self._background[process].submit(partial(self._run, output_names, feeds, out), feeds, out)

    def pinned_array(self, shape: Sequence[int], dtype: Any = "float32") -> np.ndarray:
        """An uninitialised array that a GPU transfers by DMA, for inputs and for `out`. On a CPU, an ordinary one."""
        return tensors.pinned_array(self.device, shape, dtype)

    def loaded(self, input_feed: Mapping[str, Any]) -> LoadedModel:
        """The model as it is compiled for these inputs."""
        others = self._variants
        if self._model and not (others and others.overridable and others.fed_initializers(input_feed)):
            return self._model
        assert others
        return others.for_feeds(input_feed)


def check_settings(
    compiled: CompiledModel,
    target: Any,
    shapes: Shapes | None,
    precision: str | None,
    host: Any,
    records: object,
    typical_shapes: Shapes | None = None,
) -> None:
    """A compiled model cannot change, so settings that say otherwise are mistakes."""
    needs = compiled.requirements
    cure = "leave that out, or compile the ONNX model again"
    if target not in (None, needs.target, "opencl" if needs.opencl else "cpu") or host is not None:
        raise InputError(f"the model is compiled for {needs.target}, not for {host or target}; {cure}")
    compiled_in = precision_of(compiled.plan)
    if precision not in (None, compiled_in) and (precision, compiled_in) != ("fp16-fast", "fp16"):
        raise InputError(f"the model is compiled in {compiled_in}, not in {precision}; {cure}")
    if records is not None or typical_shapes:
        what = "typical shapes" if typical_shapes else "records"
        raise InputError(f"{what} apply when a model is compiled, and this one is compiled already; {cure}")
    known = {spec.name: spec.shape for spec in compiled.signature.inputs}
    for name, shape in (shapes or {}).items():
        sizes = list(zip(known.get(name) or (), shape, strict=False))
        is_same = all(new in (own, None, -1) or not isinstance(own, int) for own, new in sizes)
        if name not in known or len(shape) != len(known[name] or ()) or not is_same:
            raise InputError(f"the model is compiled for the shapes {known}, not {dict(shapes or {})}; {cure}")
