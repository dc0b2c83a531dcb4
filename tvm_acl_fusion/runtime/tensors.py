"""Checks the caller's arrays, and moves them to and from the device."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvm_acl_fusion.errors import InputError, TargetError
from tvm_acl_fusion.runtime import ffi
from tvm_acl_fusion.runtime.opencl.devices import list_devices
from tvm_acl_fusion.runtime.shape_errors import BrokenAssumption
from tvm_acl_fusion.runtime.signature import TensorSpec

Value = Any  # a NumPy array, or a TVM tensor on an OpenCL device

_MIN_ZERO_COPY_BYTES = 32 * 1024  # a smaller array is quicker to copy
UPLOADS, DOWNLOADS = 1, 2  # a device's queues beside that of its kernels


def as_value(name: str, given: Any) -> Value:
    """Returns a view of a NumPy array or a DLPack tensor, without copying."""
    if isinstance(given, np.ndarray):
        return given
    if isinstance(given, np.generic):
        return np.asarray(given)
    if not hasattr(given, "__dlpack_device__"):
        raise InputError(f"{name!r} must be a NumPy array or a DLPack tensor, not {type(given).__name__}")
    try:
        return np.from_dlpack(given) if given.__dlpack_device__()[0] == ffi.CPU else ffi.tvm_ffi.from_dlpack(given)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InputError(f"{name!r} cannot be shared through DLPack: {error}") from error


def as_input(spec: TensorSpec, given: Any) -> Value:
    """As in ONNX Runtime, an input may also be a nested list of numbers."""
    if not isinstance(given, list):
        return as_value(spec.name, given)
    try:
        return np.array(given, spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the list for {spec.name!r} is no tensor of {spec.dtype}: {error}") from None


def checked(spec: TensorSpec, given: Any, role: str = "input") -> Value:
    if (
        type(given) is np.ndarray
        and given.dtype is spec.numpy_dtype
        and (given.shape == spec.shape or spec.accepts(given.shape))
    ):
        return given  # the usual case, in a tenth of the time
    value = as_input(spec, given) if role == "input" else as_value(spec.name, given)
    dtype = value.dtype.name if isinstance(value, np.ndarray) else str(value.dtype)
    if dtype != spec.dtype:
        raise InputError(f"the {role} {spec.name!r} must be {spec.dtype}, not {dtype}; convert it with astype")
    if not spec.accepts(value.shape):
        raise InputError(f"the {role} {spec.name!r} must have the shape {spec.shape_text}, not {tuple(value.shape)}")
    return value


def check_free_dimensions(specs: Sequence[TensorSpec], values: Sequence[Value]) -> None:
    """Compiled code counts on each free dimension being at least 1, and the same in all inputs."""
    seen: dict[object, tuple[int, str]] = {}
    for spec, value in zip(specs, values, strict=True):
        for axis, key in spec.free_dimensions.items():
            size, owner = seen.setdefault(key, (value.shape[axis], spec.name))
            if size != value.shape[axis]:
                raise InputError(
                    f"the inputs {owner!r} and {spec.name!r} disagree on the dimension {key!r}: "
                    f"it is {size} in the first and {value.shape[axis]} in the second"
                )
    for size, name in seen.values():
        if not size:
            raise BrokenAssumption(f"the input {name!r} is empty, and a free dimension must be at least 1")


def check_device(name: str, value: Value, device: ffi.Device) -> None:
    if value.device != device or not value.is_contiguous():
        raise InputError(f"{name!r} is on {value.device}; it must be on the CPU, or contiguous on {device}")


@functools.cache
def _shares_host_memory(device_index: int) -> bool:
    return list_devices()[device_index].shares_host_memory


def _is_mappable(tensor: ffi.Tensor) -> bool:
    """For a tensor on an OpenCL device. An empty one has no memory to map."""
    return _shares_host_memory(tensor.device.index) and all(tensor.shape)


def _mapped(tensor: ffi.Tensor, discards: bool = False) -> np.ndarray:
    """Returns an array in the device's own memory. No kernel may use the tensor until that array is dropped."""
    return np.from_dlpack(ffi.function("acl.opencl.map")(tensor, discards))


@contextlib.contextmanager
def on_queue(device: ffi.Device, queue: int) -> Iterator[None]:
    """Sends this thread's transfers to another queue, and waits for them at the end."""
    select = ffi.function("acl.opencl.select_queue")
    select(queue)
    try:
        yield
        ffi.sync(device)
    finally:
        select(0)


def pinned_array(device: ffi.Device, shape: Sequence[int], dtype: Any) -> np.ndarray:
    try:
        sizes, kind = tuple(map(operator.index, shape)), np.dtype(dtype)
        nbytes = np.broadcast_to(np.empty((), kind), sizes).nbytes
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot make an array of the shape {shape!r} and the type {dtype!r}: {error}") from None
    if kind.hasobject:
        raise InputError("a pinned array holds numbers, not objects")
    if ffi.is_cpu(device) or not nbytes:
        return np.empty(sizes, kind)
    try:
        memory = ffi.function("acl.opencl.pinned")(device.index, nbytes)
    except RuntimeError as error:
        raise TargetError(str(error)) from error
    return np.from_dlpack(memory).view(kind).reshape(sizes)


def copy_to(device: ffi.Device, value: Value) -> ffi.Tensor:
    if isinstance(value, np.ndarray):
        return InputBuffer(TensorSpec("", value.shape, value.dtype.name), device).copy(value)
    return ffi.clone(value, device)


class InputBuffer:
    """Holds one input on the device, for arrays that kernels cannot read in place."""

    def __init__(self, spec: TensorSpec, device: ffi.Device) -> None:
        self._spec, self._device = spec, device
        self._is_on_cpu = ffi.is_cpu(device)
        self._shape: tuple[int, ...] | None = None

    def bind(self, value: Value) -> Value:
        """Returns the kernels' argument for a value: the value itself if they can read it in place, or else a copy."""
        if not isinstance(value, np.ndarray):
            check_device(self._spec.name, value, self._device)
            return value
        if self._is_on_cpu and value.nbytes >= _MIN_ZERO_COPY_BYTES and value.flags.carray and value.dtype.isnative:
            return value
        return self.copy(value)

    def copy(self, value: np.ndarray) -> ffi.Tensor:
        if value.shape != self._shape:
            self._tensor = ffi.empty(value.shape, self._spec.dtype, self._device)
            self._view, self._shape = np.from_dlpack(self._tensor) if self._is_on_cpu else None, value.shape
        if self._view is not None:
            self._view[...] = value
        elif _is_mappable(self._tensor):
            _mapped(self._tensor, discards=True)[...] = value
        else:
            ffi.upload(np.asarray(value, self._spec.dtype, order="C"), self._tensor)
        return self._tensor


def to_numpy(tensor: ffi.Tensor) -> np.ndarray:
    """Returns a copy of the tensor as a NumPy array."""
    return np.from_dlpack(tensor).copy() if ffi.is_cpu(tensor.device) else ffi.download(tensor)


def from_gpu(tensor: ffi.Tensor) -> np.ndarray:
    """Returns an output that no kernel will use again: mapped if the GPU shares the host's memory, or else copied."""
    if not _is_mappable(tensor):
        return ffi.download(tensor)
    ffi.sync(tensor.device)  # a driver may report a failed kernel only here
    array = _mapped(tensor)
    return array if array.nbytes >= _MIN_ZERO_COPY_BYTES else array.copy()


def write_into(target: Value, tensor: ffi.Tensor) -> None:
    if not isinstance(target, np.ndarray):
        ffi.copy(tensor, target)
    elif ffi.is_cpu(tensor.device):
        target[...] = np.from_dlpack(tensor)
    elif target.flags.carray and target.dtype.isnative and target.nbytes >= _MIN_ZERO_COPY_BYTES:
        ffi.copy(tensor, ffi.tvm_ffi.from_dlpack(target))
    else:
        target[...] = from_gpu(tensor)
