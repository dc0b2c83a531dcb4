"""Loads a compiled shared library."""

import itertools
import os

from tvm_acl_fusion.errors import TargetError, reason_of
from tvm_acl_fusion.runtime import ffi
from tvm_acl_fusion.runtime.files import memory_file
from tvm_acl_fusion.runtime.threads import attach_to_pool

_loads = itertools.count()


def open_library(code: bytes) -> ffi.Module:
    """Loads a library from a private in-memory copy. It is unloaded when its last user is dropped."""
    try:
        with memory_file(code) as file:
            # The loader knows libraries by path, and descriptors are reused. Even equal code must be loaded anew, since
            # it caches pointers into its module. So each load encodes a counter in redundant path separators.
            steps = "".join("./" if bit == "1" else ".//" for bit in f"{next(_loads):b}")
            path = f"{file.parent.resolve()}/{steps}{file.name}"
            library = ffi.function("ffi.Module.load_from_file.so")(path, "so")
            attach_to_pool(path)
            return library
    except OSError as error:
        raise TargetError(f"cannot copy the model's code into memory: {error.strerror}") from error
    except RuntimeError as error:
        # What follows the path is the loader's own message.
        reason = reason_of(error).split(f"{path} ", 1)[-1].removeprefix(f"{path}: ").replace(path, "the model")
        if "GLIBC_" in reason:
            reason += f"; this machine has {os.confstr('CS_GNU_LIBC_VERSION')}. Compile it again with this release"
        raise TargetError(f"cannot load the model's code: {reason}") from error
