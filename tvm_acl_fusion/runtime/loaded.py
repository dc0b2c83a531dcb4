"""A compiled model on its device, with its weights prepared."""

from tvm_acl_fusion.runtime import tensors
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.executor import Executor


class LoadedModel:
    def __init__(self, model: CompiledModel, device: int | str | None, threads: int | None) -> None:
        self.plan = model.plan
        self.executor = executor = Executor(model.library, model.requirements, model.signature, device, threads)
        # One recipe at a time, so that the device never holds all the weights both plain and packed.
        self.state = [
            executor.prepare(recipe, lambda index: tensors.copy_to(executor.device, model.weights[index]))
            for recipe in model.recipes
        ]
