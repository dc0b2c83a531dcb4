"""Loads a compiled model onto its device and packs its weights."""

import ctypes
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tvm_acl_fusion.runtime import ffi, tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.executor import Executor, PrepackStep

_ALIGNMENT = 64  # a cache line
_MIN_TRIM_ELEMENTS = 1 << 18
_malloc_trim = ctypes.CDLL(None).malloc_trim  # returns freed memory to the system


def _keys_by_content(model: CompiledModel) -> list[object]:
    digests = [(x.shape, x.dtype, hashlib.sha256(x.reshape(-1).view(np.uint8).data).digest()) for x in model.weights]
    return [(step.kernel, step.scalars, *(digests[index] for index in step.weights)) for step in model.prepack_steps]


def _allocate_contiguously(prepack_steps: Sequence[PrepackStep]) -> list[ffi.Tensor | None]:
    """Allocates the packed parameters in one block of memory, in the order of their use.

    A kernel prefetches the weights after those that it is using, so at its end it fetches the next layer's.
    """
    sizes = [math.prod(step.shape) * np.dtype(step.dtype).itemsize if step.kernel else 0 for step in prepack_steps]
    block = np.empty(sum(sizes) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
    buffers, end = [], 0
    for step, size in zip(prepack_steps, sizes, strict=True):
        start = end + -(block.ctypes.data + end) % _ALIGNMENT
        end = start + size
        view = block[start:end].view(step.dtype)
        buffers.append(ffi.tvm_ffi.from_dlpack(view.reshape(step.shape)) if size else None)
    return buffers


class LoadedModel:
    def __init__(
        self,
        model: CompiledModel,
        device: int | str | None,
        threads: int | None,
        consume: bool = False,
        siblings: Iterable["LoadedModel"] | None = None,
    ) -> None:
        """Loads the model. With `consume`, it frees each weight after packing, so that memory never holds two sets.

        It shares the packed parameters that it has in common with its `siblings`, which were loaded with siblings too.
        """
        self.plan = model.plan
        self.executor = Executor(model.library, model.requirements, model.signature, device, threads)
        keys: Sequence[object] = range(len(model.prepack_steps)) if siblings is None else _keys_by_content(model)
        known = {key: tensor for sibling in siblings or () for key, tensor in sibling._by_key.items()}
        steps = {key: step for key, step in zip(keys, model.prepack_steps, strict=True) if key not in known}
        uses = Counter(index for step in steps.values() for index in step.weights)

        def upload(index: int) -> ffi.Tensor:
            tensor = tensors.copy_to(self.executor.device, model.weights[index])
            uses[index] -= 1
            if consume and not uses[index]:
                model.weights[index] = np.empty(0)
                if math.prod(tensor.shape) >= _MIN_TRIM_ELEMENTS:
                    _malloc_trim(0)
            return tensor

        buffers = [None] * len(steps) if self.executor.is_gpu else _allocate_contiguously(list(steps.values()))
        for (key, step), out in zip(steps.items(), buffers, strict=True):
            known[key] = self.executor.prepare(step, upload, out)
        self._by_key: dict[object, ffi.Tensor] = {key: known[key] for key in keys}
        self.packed_params = [known[key] for key in keys]
        self.executor.wait()
