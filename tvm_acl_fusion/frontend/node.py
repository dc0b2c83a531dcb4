"""What a converter sees of an ONNX node, and what the table says about an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.dynamic import read_sizes
from tvm_acl_fusion.frontend.limits import Refusal
from tvm_acl_fusion.frontend.tensor import Tensor
from tvm_acl_fusion.schedules.ops.dims import NotStatic, Size


@dataclass(frozen=True)
class OnnxNode:
    """A node whose attributes, number of inputs and types agree with its schema and with the table."""

    schema: onnx.defs.OpSchema
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]  # with the defaults of the node's opset
    wanted: Sequence[bool]  # for each output, whether anything reads it
    run_graph: Callable[..., list[Tensor]]  # of a graph and its inputs

    @property
    def version(self) -> int:
        return self.schema.since_version

    @property
    def tensors(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.inputs))]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int = 0) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise Refusal(f"input {index} is missing")
        return tensor

    def constant(self, index: int) -> np.ndarray:
        array = self.input(index).array
        if array is None:
            name = self.schema.inputs[index].name
            if self.input(index).entries is not None:
                raise NotStatic(f"its input {name!r} is computed from free dimensions")
            raise Refusal(f"its input {name!r} is known only at run time, and must be a constant")
        return array

    def values(self, index: int, attribute: str = "") -> list[Any] | None:
        """An optional constant input as a flat list. Older opsets have it as `attribute`."""
        if self.optional(index):
            return self.constant(index).ravel().tolist()
        return self.get(attribute)

    def sizes(self, index: int, attribute: str = "") -> list[Size] | None:
        """As `values`, for integers, which may be symbolic or come at run time."""
        x = self.optional(index)
        return read_sizes(x) if x and x.array is None else self.values(index, attribute)


Converter = Callable[[OnnxNode], Tensor | Sequence[Tensor | None]]


@dataclass(frozen=True)
class OperatorSpec:
    """One row of the table."""

    convert: Converter | None  # None: inline the function that ONNX defines the operator by
    attributes: str = ""  # those allowed; `name=a|b` allows only those values
    types: frozenset[str] = dtypes.COMPUTED  # of the inputs, as far as the schema allows them too
    converts: Callable[[OnnxNode], bool] = lambda node: True  # for any other node, the function is inlined

    @cached_property
    def allowed(self) -> dict[str, list[str]]:
        """Each allowed attribute, with its allowed values if they are restricted."""
        entries = (entry.partition("=") for entry in self.attributes.split())
        return {name: values.split("|") if values else [] for name, _, values in entries}
