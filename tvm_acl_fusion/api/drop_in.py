"""Translates the arguments and results of ONNX Runtime's `InferenceSession`, so that ours can stand in for it."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypedDict

from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.runtime.opencl.devices import list_devices
from tvm_acl_fusion.runtime.signature import TensorSpec

CPU_PROVIDER, OPENCL_PROVIDER = "CPUExecutionProvider", "OpenCLExecutionProvider"
_GPU_PROVIDERS = {
    f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu")
}


Callback = Callable[[list[Any], Any, str], object]


class IgnoredArguments(TypedDict, total=False):
    """They steer ONNX Runtime's own optimiser and providers, and change no result."""

    disabled_optimizers: Any
    enable_fallback: Any
    read_config_from_model: Any


class Shape(list[Any]):
    """A list, as ONNX Runtime's shapes are, that also stands for the tuple of its sizes, as NumPy's are."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        return Shape(list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def __add__(self, other: Iterable[Any]) -> "Shape":
        return Shape([*self, *other])

    def __radd__(self, other: Iterable[Any]) -> "Shape":
        return Shape([*other, *self])


def with_list_shapes(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    return [spec if spec.shape is None else replace(spec, shape=Shape(spec.shape)) for spec in specs]  # type: ignore[arg-type]


def is_session_options(value: object) -> bool:
    return hasattr(value, "intra_op_num_threads")


def threads_of(sess_options: Any) -> int | None:
    if sess_options is not None and not is_session_options(sess_options):
        raise InputError(f"sess_options must be an onnxruntime.SessionOptions, not {type(sess_options).__name__}")
    return None if sess_options is None else sess_options.intra_op_num_threads or None


def provider_names(providers: Any) -> list[str]:
    """Each provider is a name, or a name and its options."""
    if isinstance(providers, list | tuple | None):
        names = [x[0] if isinstance(x, list | tuple) and x else x for x in providers or ()]
        if all(isinstance(name, str) and name.endswith("ExecutionProvider") for name in names):
            return names
    raise InputError(f"providers must be a list of names such as {CPU_PROVIDER!r}, not {providers!r}")


def choose_provider(providers: Any, options: Sequence[Any] | None) -> tuple[str, int | None]:
    """The first provider that this machine has, and its OpenCL device. As in ONNX Runtime, the CPU is the last."""
    for position, name in enumerate(provider_names(providers)):
        if name == CPU_PROVIDER:
            break
        if name in _GPU_PROVIDERS or name == OPENCL_PROVIDER:
            own = (
                (options or ())[position : position + 1]
                if isinstance(providers[position], str)
                else providers[position][1:]
            )
            index = int((own[0] if own else {}).get("device_id", 0))
            devices = [x for x in list_devices() if x.kind == "GPU" or name == OPENCL_PROVIDER]
            if index in range(len(devices)):
                return name, devices[index].index
    return CPU_PROVIDER, None


def check_ignored(arguments: Iterable[str]) -> None:
    for name in (name for name in arguments if name not in IgnoredArguments.__annotations__):
        raise TypeError(f"InferenceSession() got an unexpected keyword argument {name!r}")


def check_run_options(run_options: Any) -> None:
    if not hasattr(run_options, "terminate"):
        raise InputError(f"run_options must be an onnxruntime.RunOptions, not {type(run_options).__name__}")
    if run_options.terminate:
        raise InputError("the run was not started, because run_options.terminate is set")


def call_back(callback: Callback, user_data: Any, future: Future[list[Any]]) -> None:
    error = "the run was cancelled" if future.cancelled() else future.exception()
    callback([] if error else future.result(), user_data, str(error or ""))
