"""Registers the functions that compiled models call: control flow from here, and the rest from src/builtins.cc."""

import ctypes
import itertools
from importlib import metadata
from typing import Any

import numpy as np

from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.runtime import ffi, tensors

_path = metadata.distribution("tvm-acl-fusion").locate_file("tvm_acl_fusion/runtime/libacl_builtins.so")
BEST_FIT_ALLOCATOR: int = ctypes.CDLL(str(_path)).acl_register_builtins()

_invoke = ffi.function("vm.builtin.invoke_closure")


def _is_true(condition: Any) -> bool:
    return bool(condition if isinstance(condition, int) else ffi.download(condition).item())


@ffi.tvm_ffi.register_global_func("acl.if")
def _branch(vm: Any, condition: Any, if_true: Any, if_false: Any, *arguments: Any) -> Any:
    return _invoke(vm, if_true if _is_true(condition) else if_false, *arguments)


@ffi.tvm_ffi.register_global_func("acl.loop")
def _loop(vm: Any, body: Any, name: str, count: Any, condition: Any, state: Any, empties: Any, *arguments: Any) -> Any:
    """Returns the last state and the stacked scan outputs, or their `empties` after no iteration.

    The body takes the symbols and the iteration's number as one shape, the state, and the other arguments. It returns
    the next condition, the next state and its scan outputs.
    """
    symbols, *others = arguments
    steps = []
    for iteration in itertools.count() if count is None else range(count):
        if condition is not None and not _is_true(condition):
            break
        again, *results = _invoke(vm, body, ffi.tvm_ffi.Shape((*symbols, iteration)), *state, *others)
        condition, state = None if condition is None else again, results[: len(state)]
        steps.append([ffi.download(x) for x in results[len(state) :]])
    if not steps:
        return [*state, *empties]
    if any(x.shape != first.shape for step in steps for x, first in zip(step, steps[0], strict=True)):
        raise InputError(f"{name}: the shape of a scan output changes between iterations")
    stacked = zip(zip(*steps, strict=True), empties, strict=True)
    return [*state, *(tensors.copy_to(empty.device, np.stack(arrays)) for arrays, empty in stacked)]
