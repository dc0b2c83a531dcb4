"""A compiled model on its device, with its weights prepared."""

import ctypes
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import tvm

from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.executor import Executor, Recipe

_ALIGNMENT = 64  # a cache line
_LARGE = 1 << 18  # elements
_return_free_memory = ctypes.CDLL(None).malloc_trim  # the C library would keep it for later


def _side_by_side(recipes: Sequence[Recipe]) -> list[tvm.runtime.Tensor | None]:
    """Places for the prepared weights in one block of memory, in the order of their use.

    A kernel prefetches the weights after those that it is using, so at its end it fetches the next layer's.
    """
    sizes = [math.prod(r.shape) * np.dtype(r.dtype).itemsize if r.kernel else 0 for r in recipes]
    block = np.empty(sum(sizes) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
    places, end = [], 0
    for recipe, size in zip(recipes, sizes, strict=True):
        start = end + -(block.ctypes.data + end) % _ALIGNMENT
        end = start + size
        places.append(
            tvm.runtime.from_dlpack(block[start:end].view(recipe.dtype).reshape(recipe.shape)) if size else None
        )
    return places


class LoadedModel:
    def __init__(
        self, model: CompiledModel, device: int | str | None, threads: int | None, consume: bool = False
    ) -> None:
        """With `consume` the model gives up each weight after its last use, so that memory never holds two sets."""
        self.plan = model.plan
        self.executor = Executor(model.library, model.requirements, model.signature, device, threads)
        uses = Counter(index for recipe in model.recipes for index in recipe.weights)

        def upload(index: int) -> tvm.runtime.Tensor:
            tensor = tensors.copy_to(self.executor.device, model.weights[index])
            uses[index] -= 1
            if consume and not uses[index]:
                model.weights[index] = np.empty(0)
                if math.prod(tensor.shape) >= _LARGE:
                    _return_free_memory(0)
            return tensor

        places = [None] * len(model.recipes) if self.executor.is_gpu else _side_by_side(model.recipes)
        self.state = [
            self.executor.prepare(recipe, upload, place) for recipe, place in zip(model.recipes, places, strict=True)
        ]
        self.executor.wait()
