"""Binds TVM's runtime library through `tvm_ffi` alone, because `import tvm` loads the compiler, which takes a second.

The objects here have only the methods of `tvm_ffi`'s classes, unless something else has imported `tvm`.
"""

import ctypes
import importlib
import sys
from importlib import metadata
from typing import Any, TypeAlias

import numpy as np


def import_without(name: str, *optional: str) -> Any:
    """Imports a module as if these packages, which it would import if it could, were not installed."""
    hidden = [] if name in sys.modules else [package for package in optional if package not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for package in hidden:
            del sys.modules[package]


def import_compiler() -> None:
    import_without("tvm", "torch")


# All are slow to import, and only add conversions. DLPack serves PyTorch's tensors, and we store bfloat16 as uint16.
tvm_ffi = import_without("tvm_ffi", "torch", "cuda", "ml_dtypes")
ctypes.CDLL(str(metadata.distribution("apache-tvm").locate_file("tvm/lib/libtvm_runtime.so")), ctypes.RTLD_GLOBAL)

Device: TypeAlias = Any
Tensor: TypeAlias = Any
Module: TypeAlias = Any
function = tvm_ffi.get_global_func

CPU = 1  # DLPack's kDLCPU
_POOLED_ALLOCATOR = 2
_ATTRIBUTES = {"max_threads_per_block": 1, "max_shared_memory_per_block": 3, "name": 5, "multi_processor_count": 7}

_allocate, _synchronize = function("runtime.TVMTensorAllocWithScope"), function("runtime.Device_StreamSync")
copy = function("runtime.TVMTensorCopyFromTo")


def device(opencl: int | None = None) -> Device:
    """The OpenCL device with this index, or the CPU."""
    return tvm_ffi.device("cpu", 0) if opencl is None else tvm_ffi.device("opencl", opencl)


def is_cpu(place: Device) -> bool:
    return bool(place.dlpack_device_type() == CPU)


def attribute(place: Device, name: str) -> Any:
    return function("runtime.GetDeviceAttr")(place.dlpack_device_type(), place.index, _ATTRIBUTES[name])


def sync(place: Device) -> None:
    _synchronize(place, 0)


def empty(shape: Any, dtype: Any, place: Device) -> Tensor:
    return _allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), place, None)


def clone(tensor: Tensor, place: Device) -> Tensor:
    copy(tensor, result := empty(tensor.shape, tensor.dtype, place))
    return result


def upload(array: np.ndarray, tensor: Tensor) -> None:
    """The array is contiguous, and has the tensor's shape and type."""
    function("runtime.TVMTensorCopyFromBytes")(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)


def download(tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape, str(tensor.dtype))
    function("runtime.TVMTensorCopyToBytes")(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return array


def virtual_machine(library: Module, place: Device, allocator: int | None = None) -> Module:
    """A Relax VM on a device. `allocator` replaces TVM's pool there."""
    vm = library["vm_load_executable"]()
    host = () if is_cpu(place) else (CPU, 0, _POOLED_ALLOCATOR)
    vm["vm_initialization"](place.dlpack_device_type(), place.index, allocator or _POOLED_ALLOCATOR, *host)
    return vm
