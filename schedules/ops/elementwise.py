"""Simple operators, and the epilogue that a group's simple operators make together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm_acl_fusion.schedules.ops.tensors import Declined, Literal, Operator, Quantization, TensorInfo, broadcast

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ACTIVATIONS = ("tanh", "sigmoid", "softplus", "relu", "silu", "gelu", "gelu_tanh")
_UNARY = ("neg", "abs", "round", "sqrt", "exp", "log", "erf", *_ACTIVATIONS)
_BINARY = ("add", "sub", "mul", "div", "min", "max", "prelu", *COMPARISONS)
ARITY = dict.fromkeys((*_UNARY, "cast"), 1) | dict.fromkeys(_BINARY, 2) | {"clamp": 3, "where": 3}

_CAST_TYPES = ("float32", "float16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")


@dataclass(frozen=True)
class Elementwise(Operator):
    """One of the operators in `ARITY`, with NumPy's broadcasting. `to` is the type that a cast gives."""

    name: str
    to: str | None = None
    is_complex: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if self.name not in ARITY:
            return Declined(f"unknown operator: choose from {', '.join(ARITY)}")
        if len(inputs) != ARITY[self.name]:
            return Declined(f"it takes {ARITY[self.name]} operands, not {len(inputs)}")
        shape = broadcast([tensor.shape for tensor in inputs])
        if isinstance(shape, Declined):
            return shape
        if self.name == "cast":
            if self.to is None or self.to not in _CAST_TYPES or inputs[0].dtype not in _CAST_TYPES:
                return Declined(f"unsupported data type: casts are among {', '.join(_CAST_TYPES)}")
            return TensorInfo(shape, self.to)
        if self.name == "where":
            if inputs[0].dtype != "bool":
                return Declined("unsupported data type: the condition must be bool")
            inputs = inputs[1:]
        return self.check_types(inputs) or TensorInfo(
            shape, "bool" if self.name in COMPARISONS else inputs[0].value_type
        )


@dataclass(frozen=True)
class Quantize(Operator):
    """round(x / scale) + zero point, saturated to int8 or uint8."""

    quantization: Quantization
    dtype: str
    name = "quantize"
    is_complex: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return self.check_types(inputs) or TensorInfo(inputs[0].shape, self.dtype)


@dataclass(frozen=True)
class Dequantize(Operator):
    """(q − zero point) × scale, in float32."""

    quantization: Quantization
    name = "dequantize"
    is_complex: ClassVar[bool] = False
    accepts: ClassVar[tuple[str, ...]] = ("int8", "uint8", "int16")

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return self.check_types(inputs) or TensorInfo(inputs[0].shape)


@dataclass(frozen=True)
class Copy(Operator):
    """The same values, so that they can be stored in a second place."""

    name = "copy"
    is_complex: ClassVar[bool] = False

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return TensorInfo(inputs[0].shape, inputs[0].value_type)


@dataclass(frozen=True)
class Step:
    op: Elementwise
    operands: tuple[int | Literal, ...]


@dataclass(frozen=True)
class Epilogue:
    """Simple operators over numbered values: 0 is the root's result, then come `inputs`, then each step's result.

    `results` are the values to store, and `outputs` the tensors that take them.
    """

    outputs: tuple[TensorInfo, ...]
    results: tuple[int, ...] = (0,)
    inputs: tuple[TensorInfo, ...] = ()
    steps: tuple[Step, ...] = ()
