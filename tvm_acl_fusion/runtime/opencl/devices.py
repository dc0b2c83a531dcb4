"""Finds the OpenCL devices of this machine."""

import functools
from typing import Any

from tvm_acl_fusion.errors import TargetError
from tvm_acl_fusion.hardware.description import Device
from tvm_acl_fusion.runtime import ffi, opencl
from tvm_acl_fusion.runtime.files import cache_folder, trim

_BINARY_CACHE_BYTES = 256 << 20
NO_DEVICE = (
    "no OpenCL device was found; install your GPU's OpenCL driver "
    "(or PoCL: apt install pocl-opencl-icd ocl-icd-libopencl1), or use the target cpu"
)


@functools.cache
def _trim_binaries() -> None:
    trim(cache_folder() / "opencl", _BINARY_CACHE_BYTES)


def list_devices() -> list[Device]:
    """Returns the usable devices, GPUs first."""
    opencl.register()
    _trim_binaries()
    query = ffi.function("acl.opencl.devices", allow_missing=True)
    if query is None:
        raise TargetError("this build of TVM has an OpenCL runtime of its own; use the apache-tvm wheel from PyPI")
    try:
        rows = query()
    except RuntimeError as error:
        raise TargetError(str(error)) from None
    devices = []
    for index, (platform, kind, capability, vendor, *abilities) in enumerate(rows):
        queries = "name", "multi_processor_count", "max_threads_per_block", "max_shared_memory_per_block"
        device_name, *limits = (ffi.attribute(ffi.device(index), query) for query in queries)
        names = "has_float64", "has_half_arithmetic", "has_images", "shares_host_memory"
        details: dict[str, Any] = {name: text == "1" for name, text in zip(names, abilities, strict=True)}
        details |= {"capability": int(capability), "vendor": str(vendor)}
        devices.append(Device(index, str(device_name), str(platform), str(kind), *limits, **details))
    return devices


def find_device(choice: int | str | None = None) -> Device:
    """Returns the device with this index or with this text in its name, or by default the first."""
    devices = list_devices()
    if not devices:
        raise TargetError(NO_DEVICE)
    wanted = str(choice or 0).lower()
    for device in devices:
        matches = int(wanted) == device.index if wanted.isdecimal() else wanted in device.name.lower()
        if matches:
            return device
    listing = ", ".join(f"{device.index} ({device.name})" for device in devices)
    raise TargetError(f"there is no OpenCL device {choice!r}; choose from {listing}")
