"""The way to run a model from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Unpack

import numpy as np

from tvm_acl_fusion.api import drop_in
from tvm_acl_fusion.api.async_runs import AsyncRuns
from tvm_acl_fusion.api.notice import compile_notice
from tvm_acl_fusion.api.opening import Settings, open_onnx_model
from tvm_acl_fusion.api.variants import Variants
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.precision import check_precision, node_names, precision_of
from tvm_acl_fusion.runtime import ffi, tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled
from tvm_acl_fusion.runtime.executor import Turn
from tvm_acl_fusion.runtime.loaded import LoadedModel
from tvm_acl_fusion.runtime.opencl.devices import find_device
from tvm_acl_fusion.runtime.shape_errors import BrokenAssumption
from tvm_acl_fusion.runtime.signature import ModelMetadata, Shapes, TensorSpec
from tvm_acl_fusion.runtime.threads import thread_count


class InferenceSession:
    """Runs an ONNX model (a path, bytes, a ModelProto or an ONNXProgram) or a compiled one.

    It takes the arguments of ONNX Runtime's session too, by position or by name.
    A compiled model brings its own target. An ONNX model is compiled now, once for all sizes of its free
    dimensions. Only if those cannot stay free is it compiled for each new shape.
    Any number of threads may call `run` at once.
    """

    def __init__(
        self,
        model: Any = None,
        target: Any = None,
        shapes: Any = None,
        precision: Any = None,
        records: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        *,
        device: int | str | None = None,
        host: Any = None,
        typical_shapes: Shapes | None = None,
        keep_fp32: Iterable[str] = (),
        progress: Callable[[str], object] | None = None,
        path_or_bytes: Any = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Unpack[drop_in.IgnoredArguments],
    ) -> None:
        drop_in.check_ignored(ignored)
        model = path_or_bytes if model is None else model
        if drop_in.is_session_options(target):
            target, sess_options = None, target
        if isinstance(shapes, list | tuple) and target is None:
            shapes, providers = None, shapes
            precision, provider_options = None, precision or provider_options
        threads = drop_in.threads_of(sess_options) if threads is None else threads
        check_precision(precision)
        thread_count(threads)
        self._provider, provider_device = drop_in.choose_provider(providers, provider_options)
        self._session_options = sess_options
        self._model: LoadedModel | None = None
        self._variants: Variants | None = None
        self._background: dict[int, AsyncRuns] = {}
        given, show = model if isinstance(model, CompiledModel) else None, progress or (lambda step: None)

        def load(compiled: CompiledModel, siblings: Iterable[LoadedModel] | None = None) -> LoadedModel:
            show("Preparing the weights")
            return LoadedModel(compiled, device, threads, compiled is not given, siblings)

        main: CompiledModel | None
        if given or is_compiled(model):
            main = given or CompiledModel.load(model)
            check_settings(main, target, shapes, precision, host, records, typical_shapes, keep_fp32)
            self._is_gpu = main.requirements.opencl
        else:
            if target is None and provider_device is not None:
                target, device = "opencl", provider_device if device is None else device
            settings = Settings(
                "cpu" if target is None else target,
                host,
                device,
                records,
                precision,
                shapes,
                typical_shapes,
                node_names(keep_fp32),
            )
            with compile_notice(progress is None):
                main, self._variants, self._signature, self._is_gpu = open_onnx_model(model, settings, load, show)
        self._device_choice = device
        if main:
            self._signature = main.signature
            self._model = self._variants.load_main(main) if self._variants else load(main)

    def get_inputs(self) -> list[TensorSpec]:
        return drop_in.with_list_shapes(self._signature.inputs)

    def get_overridable_initializers(self) -> list[TensorSpec]:
        """The inputs that may be fed, but need not be."""
        return drop_in.with_list_shapes(self._variants.overridable.values() if self._variants else ())

    def get_outputs(self) -> list[TensorSpec]:
        return drop_in.with_list_shapes(self._signature.outputs)

    def get_providers(self) -> list[str]:
        """The provider that stands for the device, and then the CPU's."""
        gpu = drop_in.OPENCL_PROVIDER if self._provider == drop_in.CPU_PROVIDER else self._provider
        return [*[gpu] * self._is_gpu, drop_in.CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._session_options

    def disable_fallback(self) -> None:
        """Does nothing, because a session never moves to another device."""

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    @property
    def device(self) -> Any:
        """Where to make tensors that `run` can use with no copy through the host."""
        ffi.import_compiler()  # which gives a device its properties
        return self._device()

    def _device(self) -> ffi.Device:
        return ffi.device(find_device(self._device_choice).index if self._is_gpu else None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        out: Sequence[Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or with None all of them, as new NumPy arrays or written into `out`."""
        if run_options is not None:
            drop_in.check_run_options(run_options)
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
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: drop_in.Callback | None = None,
        user_data: Any = None,
        run_options: Any = None,
        *,
        out: Sequence[Any] | None = None,
    ) -> Future[list[Any]]:
        """Queues a run on the session's own threads. Leave the tensors alone until the future is done.

        As in ONNX Runtime, `callback` then gets the outputs, `user_data`, and an error message or "".
        """
        if run_options is not None:
            drop_in.check_run_options(run_options)
        # By process, because a forked child has none of its parent's threads.
        if (process := os.getpid()) not in self._background:
            self._background.setdefault(process, AsyncRuns(self._is_gpu))  # threads may race here
        feeds = dict(input_feed)
        future = self._background[process].submit(partial(self._run, output_names, feeds, out), feeds, out)
        if callback:
            future.add_done_callback(partial(drop_in.call_back, callback, user_data))
        return future

    def pinned_array(self, shape: Sequence[int], dtype: Any = "float32") -> np.ndarray:
        """An uninitialised array that a GPU transfers by DMA, for inputs and for `out`. On a CPU, an ordinary one."""
        return tensors.pinned_array(self._device(), shape, dtype)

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
    keep_fp32: Iterable[str] = (),
) -> None:
    """A compiled model cannot change, so settings that say otherwise are mistakes."""
    needs = compiled.requirements
    cure = "leave that out, or compile the ONNX model again"
    if target not in (None, needs.target, "opencl" if needs.opencl else "cpu") or host is not None:
        raise InputError(f"the model is compiled for {needs.target}, not for {host or target}; {cure}")
    compiled_in = precision_of(compiled.plan)
    if precision not in (None, compiled_in) and (precision, compiled_in) != ("fp16-fast", "fp16"):
        raise InputError(f"the model is compiled in {compiled_in}, not in {precision}; {cure}")
    if records is not None or typical_shapes or keep_fp32:
        what = "typical shapes" if typical_shapes else "layers to keep in fp32" if keep_fp32 else "records"
        raise InputError(f"{what} apply when a model is compiled, and this one is compiled already; {cure}")
    known = {spec.name: spec.shape for spec in compiled.signature.inputs}
    for name, shape in (shapes or {}).items():
        sizes = list(zip(known.get(name) or (), shape, strict=False))
        is_same = all(new in (own, None, -1) or not isinstance(own, int) for own, new in sizes)
        if name not in known or len(shape) != len(known[name] or ()) or not is_same:
            raise InputError(f"the model is compiled for the shapes {known}, not {dict(shapes or {})}; {cure}")
