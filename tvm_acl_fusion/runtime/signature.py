"""Describes the names, shapes and types of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}

Shapes = Mapping[str, Sequence[int | None]]


@dataclass(frozen=True)
class TensorSpec:
    """Describes one input or output. A free dimension is its name or None; an unknown rank is a shape of None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: str
    typical: tuple[int, ...] | None = field(
        default=None, compare=False, repr=False
    )  # for free dimensions, a fitting shape

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @cached_property
    def free_dimensions(self) -> dict[int, object]:
        """Returns a key for each free axis. Inputs whose axes have one key must agree on that size.

        Some exporters write "?", or one name, for all the unknown sizes of an input, so such a name counts as none.
        """
        shape = self.shape or ()
        return {
            axis: size if size not in (None, "?") and shape.count(size) == 1 else (self.name, axis)
            for axis, size in enumerate(shape)
            if not isinstance(size, int)
        }

    def shape_at(self, values: Mapping[object, int]) -> tuple[int, ...]:
        """Returns the shape with these values for the keys of its free dimensions."""
        sizes = enumerate(self.shape or ())
        return tuple(size if isinstance(size, int) else values[self.free_dimensions[axis]] for axis, size in sizes)

    def accepts(self, shape: Sequence[object]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape) and [shape[axis] for axis in self._fixed] == [*self._fixed.values()]
        )

    @cached_property
    def _fixed(self) -> dict[int, int]:
        return {axis: size for axis, size in enumerate(self.shape or ()) if isinstance(size, int)}

    @property
    def shape_text(self) -> str:
        sizes = ["?" if size is None else str(size) for size in self.shape or ()]
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @property
    def type(self) -> str:
        """Returns the type as ONNX Runtime spells it."""
        return f"tensor({_ONNX_TYPE_NAMES.get(self.dtype, self.dtype)})"


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself, under ONNX Runtime's names."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    checks: tuple[str, ...] = ()  # messages of run-time checks; a result after the outputs has a flag for each
    owned_outputs: tuple[int, ...] = ()  # outputs that share no memory with an input, a weight or each other
    is_dynamic: bool = False  # whether the sizes of its buffers vary between runs
    constant_inputs: tuple[str, ...] = ()  # inputs of the ONNX model whose initializers are compiled in
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
