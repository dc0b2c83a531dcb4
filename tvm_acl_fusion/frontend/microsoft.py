"""ONNX Runtime's own operators: those of the domain `com.microsoft`, and a few that it takes in ONNX's domain.

`onnx` has no schemas for them, so each is described by its inputs, and borrows the attributes of a plain operator.
"""

from dataclasses import dataclass, replace
from functools import cache

import onnx
from onnx.defs import OpSchema

from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.limits import NEWEST_OPSET, require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode, OperatorSpec
from tvm_acl_fusion.frontend.operators import attention, normalization, optimized, pooling, quantization, recurrent
from tvm_acl_fusion.frontend.table import OPERATORS
from tvm_acl_fusion.frontend.tensor import Tensor

DOMAIN = "com.microsoft"
_OPSET = 13  # of the plain operators

_TYPES = {
    **dict.fromkeys(("T", "TB", "TY"), "int8 uint8"),
    "Quantized": "int4 uint4 int8 uint8 int16 uint16 int32",
    "Real": "float float16",
    "F": "float",
    "I": "int32",
    "U": "uint8",
    "Zero": "uint8 float float16",
    "Image": "int8 uint8 float float16",
    "B": "bool",
    "Mixed": "int8 uint8 float",
}
_OWN_ATTRIBUTES = {
    name: kind
    for kind, names in [
        (OpSchema.AttrType.INT, "channels_last opset transBatchA transBatchB num_heads unidirectional do_rotary"),
        (OpSchema.AttrType.INT, "K N bits block_size accuracy_level past_present_share_buffer"),
        (OpSchema.AttrType.INTS, "qkv_hidden_sizes"),
        (
            OpSchema.AttrType.FLOAT,
            "alpha scale epsilon activation_alpha activation_beta activation_gamma mask_filter_value",
        ),
        (OpSchema.AttrType.FLOATS, "activation_params bias"),
        (OpSchema.AttrType.STRING, "activation"),
    ]
    for name in names.split()
}


@dataclass(frozen=True)
class _Row:
    plain: str
    inputs: str  # each is name:type, then ? if it is optional or * if it repeats
    attributes: str = ""
    convert: Converter | None = None  # None: dequantise, the plain operator, quantise
    outputs: int = 1


def _operand(name: str, kind: str = "T") -> str:
    return f"{name}:{kind} {name}_scale:F {name}_zero_point:{kind}?"


_RESULT = "y_scale:F y_zero_point:T?"
_UNARY, _BINARY = f"{_operand('x')} {_RESULT}", f"{_operand('a')} {_operand('b')} {_RESULT}"


def _through_floats(plain: str, node: OnnxNode) -> Tensor:
    """After any condition come each operand's data, scale and zero point, and last the result's scale and zero."""
    opset = node.get("opset", _OPSET)
    require(0 < opset <= NEWEST_OPSET, f"opset={opset} is not supported")
    conditions = [node.input()] if plain == "Where" else []
    starts = range(len(conditions), len(node.inputs) - 2, 3)
    operands = [quantization.dequantize_input(node, start) for start in starts]
    convert = OPERATORS[plain].convert
    assert convert
    schema = onnx.defs.get_schema(plain, opset)
    y = convert(replace(node, schema=schema, inputs=conditions + operands))
    assert isinstance(y, Tensor)
    return quantization.quantize_output(node, y, starts[-1] + 3, node.input(starts[0]).dtype)


def _concat(node: OnnxNode) -> Tensor:
    scale, zero, *parts = node.tensors
    types = [zero.dtype, "float32", zero.dtype] * (len(parts) // 3)
    require([x.dtype for x in parts] == types, f"each part must be {zero.dtype} data, a scale and a zero point")
    return _through_floats("Concat", replace(node, inputs=[*parts, scale, zero]))


def _channels_last(plain: str) -> Converter:
    return optimized.in_channels_last(lambda node: _through_floats(plain, node))


def _attributes(plain: str, more: str = "") -> str:
    return f"{OPERATORS[plain].attributes} {more}"


def _lstm_inputs() -> str:
    optional = "b:F? lengths:I? initial_h:F? initial_c:F? peepholes:F?"
    return f"x:F w:T r:T {optional} w_scale:F w_zero_point:T r_scale:F r_zero_point:T"


_HEADS = "num_heads scale unidirectional=0 mask_filter_value"
_SKIP = "x:Real skip:Real gamma:Real"

# These stand in ONNX's own domain, in the opsets that do not have them.
STRAYS = {
    "ImageScaler": _Row("Identity", "x:Real", "bias scale", optimized.image_scaler),
    "LayerNormalization": _Row(
        "LayerNormalization", "x:Real scale:Real bias:Real?", "axis epsilon stash_type=1", normalization.layer_norm, 3
    ),
    "SimplifiedLayerNormalization": _Row(
        "LayerNormalization", "x:Real scale:Real", "axis epsilon stash_type=1", normalization.rms_norm, 2
    ),
}
ROWS = {
    "Attention": _Row(
        "Identity",
        "x:Real weights:Real bias:Real? mask:I? past:Real? attention_bias:Real?",
        f"{_HEADS} qkv_hidden_sizes do_rotary=0 past_present_share_buffer=0",
        attention.projected_attention,
    ),
    "BiasGelu": _Row("Identity", "x:Real bias:Real", "", optimized.gelu("none")),
    "DynamicQuantizeLSTM": _Row(
        "LSTM",
        _lstm_inputs(),
        "activations clip direction=forward|reverse|bidirectional hidden_size input_forget=0",
        recurrent.dynamic_quantized_lstm,
        3,
    ),
    "DynamicQuantizeMatMul": _Row("Identity", f"a:F {_operand('b')} bias:F?", "", optimized.dynamic_quantize_matmul),
    "FastGelu": _Row("Identity", "x:Real bias:Real?", "", optimized.gelu("tanh")),
    "FusedConv": _Row(
        "Conv",
        "x:Real w:Real b:Real? z:Real?",
        _attributes("Conv", f"{optimized.ACTIVATIONS} activation_params"),
        optimized.fused_conv,
    ),
    "FusedGemm": _Row(
        "Gemm",
        "a:Real b:Real c:Real?",
        _attributes("Gemm", f"{optimized.ACTIVATIONS} activation_alpha activation_beta activation_gamma"),
        optimized.fused_gemm,
    ),
    "FusedMatMul": _Row(
        "Gemm", "a:Real b:Real", "alpha transA=0|1 transB=0|1 transBatchA=0|1 transBatchB=0|1", optimized.fused_matmul
    ),
    "Gelu": _Row("Identity", "x:Real", "", optimized.gelu("none")),
    "MatMulIntegerToFloat": _Row(
        "Identity",
        "a:T b:TB a_scale:F b_scale:F a_zero_point:T? b_zero_point:TB? bias:F?",
        "",
        optimized.matmul_integer_to_float,
    ),
    "MatMulNBits": _Row(
        "Identity",
        "a:Real b:U scales:Real zero_points:Zero? groups:I? bias:Real?",
        "K N bits=2|4|8 block_size accuracy_level",
        optimized.matmul_n_bits,
    ),
    "MultiHeadAttention": _Row(
        "Identity",
        "q:Real k:Real v:Real bias:Real? mask:I? attention_bias:Real?",
        _HEADS,
        attention.multi_head_attention,
    ),
    "NhwcMaxPool": _Row(
        "MaxPool",
        "x:Image",
        _attributes("MaxPool"),
        optimized.in_channels_last(quantization.on_centred_values(pooling.max_pool), always=True),
    ),
    "QLinearConv": _Row(
        "Conv",
        f"{_operand('x')} {_operand('w', 'TB')} y_scale:F y_zero_point:TY b:I?",
        _attributes("Conv", "channels_last=0|1"),
        optimized.in_channels_last(quantization.qlinear_conv),
    ),
    "QuickGelu": _Row("Identity", "x:Real", "alpha", optimized.quick_gelu),
    "SkipLayerNormalization": _Row(
        "Identity", f"{_SKIP} beta:Real? bias:Real?", "epsilon", optimized.skip_norm(True), 4
    ),
    "SkipSimplifiedLayerNormalization": _Row(
        "Identity", f"{_SKIP} bias:Real?", "epsilon", optimized.skip_norm(False), 4
    ),
    "DequantizeLinear": _Row(
        "DequantizeLinear", "x:Quantized scale:Real zero_point:Quantized?", "axis", quantization.dequantize
    ),
    "QGemm": _Row(
        "Gemm",
        f"{_operand('a')} {_operand('b', 'TB')} c:I? y_scale:F? y_zero_point:TY?",
        "alpha transA=0|1 transB=0|1",
        quantization.qgemm,
    ),
    "QLinearAdd": _Row("Add", _BINARY),
    "QLinearAveragePool": _Row(
        "AveragePool",
        _UNARY,
        _attributes("AveragePool", "channels_last=0|1").replace("dilations", ""),
        _channels_last("AveragePool"),
    ),
    "QLinearConcat": _Row("Concat", "y_scale:F y_zero_point:T inputs:Mixed*", "axis", _concat),
    "QLinearGlobalAveragePool": _Row(
        "GlobalAveragePool", _UNARY, "channels_last=0|1", _channels_last("GlobalAveragePool")
    ),
    "QLinearLeakyRelu": _Row("LeakyRelu", _UNARY, "alpha"),
    "QLinearMul": _Row("Mul", _BINARY),
    "QLinearSigmoid": _Row("Sigmoid", _UNARY),
    "QLinearSoftmax": _Row("Softmax", _UNARY, "axis opset"),
    "QLinearWhere": _Row("Where", f"condition:B {_BINARY}"),
    "QuantizeLinear": _Row("QuantizeLinear", "x:Real scale:Real zero_point:Quantized?", "axis", quantization.quantize),
}


def _formal(entry: str) -> OpSchema.FormalParameter:
    name, kind = entry.rstrip("?*").split(":")
    options = OpSchema.FormalParameterOption
    option = {"?": options.Optional, "*": options.Variadic}.get(entry[-1], options.Single)
    return OpSchema.FormalParameter(name, kind, param_option=option, is_homogeneous=kind != "Mixed")


def is_stray(op_type: str, opset: int | None) -> bool:
    return op_type in STRAYS and not onnx.defs.has(op_type, opset or 0)


@cache
def look_up(op_type: str, is_in_domain: bool = True) -> tuple[OperatorSpec, OpSchema]:
    require(op_type in ROWS or not is_in_domain, f"the operator of the domain {DOMAIN!r} is not supported")
    row = (ROWS if is_in_domain else STRAYS)[op_type]
    convert = row.convert or (lambda node: _through_floats(row.plain, node))
    operator = OperatorSpec(convert, row.attributes, dtypes.COMPUTED | dtypes.STORED)
    plain = onnx.defs.get_schema(row.plain, _OPSET if onnx.defs.has(row.plain, _OPSET) else NEWEST_OPSET).attributes
    own = [OpSchema.Attribute(x, _OWN_ATTRIBUTES[x], required=False) for x in operator.allowed if x not in plain]
    schema = OpSchema(
        op_type,
        DOMAIN,
        1,
        inputs=[_formal(entry) for entry in row.inputs.split()],
        outputs=[_formal("y:Mixed" + "?" * (row.outputs > 1))] * row.outputs,
        type_constraints=[(kind, [f"tensor({name})" for name in names.split()], "") for kind, names in _TYPES.items()],
        attributes=[*plain.values(), *own],
    )
    return operator, schema
