"""Makes int8 weights uint8 for the oracle.

Without VNNI, ONNX Runtime adds pairs of uint8 × int8 products in 16 bits, which saturate. Its uint8 × uint8 is exact.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from tvm_acl_fusion.frontend.reader import constants_of

# For each operator, the position of its input's zero point, and those of its weights and their zero points.
_OPERANDS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, [(3, 5)])),
    "MatMulInteger": (2, [(1, 3)]),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "DynamicQuantizeMatMul": (0, [(1, 3)]),
    "DynamicQuantizeLSTM": (0, [(1, 9), (2, 11)]),
}


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns an equivalent model, or None if no weights need to change."""
    signed = {name: x for name, x in constants_of(model).items() if x.data_type == onnx.TensorProto.INT8}
    places = []
    for index, node in enumerate(model.graph.node):
        zero, pairs = _OPERANDS.get(node.op_type, (0, []))
        is_signed = [name in signed for name in node.input] + [False] * 12
        places += [
            (index, i) for pair in pairs if not is_signed[zero] and all(is_signed[i] for i in pair) for i in pair
        ]
    if not places:
        return None
    result, names = onnx.ModelProto(), dict[str, str]()
    result.CopyFrom(model)
    for index, position in places:
        inputs = result.graph.node[index].input
        inputs[position] = names.setdefault(inputs[position], f"tvm_acl_fusion.unsigned{len(names)}")
    for old, new in names.items():
        shifted = numpy_helper.to_array(signed[old]).view(np.uint8) ^ np.uint8(128)
        result.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [new], value=numpy_helper.from_array(np.asarray(shifted)))
        )
    return result
