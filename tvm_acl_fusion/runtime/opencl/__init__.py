"""Registers an OpenCL runtime with TVM, whose wheel has none. `import tvm` calls `register` through an entry point.

So does the first look at the devices, for a process that runs compiled models without `tvm`.
"""

import ctypes
import functools
import os
from importlib import metadata

from tvm_acl_fusion.errors import TargetError
from tvm_acl_fusion.runtime.files import cache_folder


@functools.cache
def register() -> None:
    from tvm_acl_fusion.runtime import ffi

    if ffi.function("device_api.opencl", allow_missing=True):
        return  # this TVM has a runtime already
    path = metadata.distribution("tvm-acl-fusion").locate_file("tvm_acl_fusion/runtime/opencl/libacl_opencl.so")
    library = ctypes.CDLL(str(path))
    library.acl_built_for.restype = ctypes.c_char_p
    built_for = library.acl_built_for().decode()
    installed = f"{metadata.version('apache-tvm')} {metadata.version('apache-tvm-ffi').split('.post')[0]}"
    if built_for != installed:
        raise TargetError(
            f"the OpenCL runtime was built for apache-tvm and apache-tvm-ffi {built_for}, but {installed} are "
            "installed; reinstall tvm-acl-fusion"
        )
    library.acl_register(os.fsencode(cache_folder() / "opencl"))
