"""A compiled model on its device, with its weights prepared."""

from collections import Counter

import numpy as np
import tvm

from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.executor import Executor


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
            return tensor

        self.state = [self.executor.prepare(recipe, upload) for recipe in model.recipes]
