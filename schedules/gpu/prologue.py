"""A prologue: element-wise operators that a GEMM applies as it loads its input, whose result is never stored."""

from dataclasses import dataclass, replace

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import let
from tvm_acl_fusion.schedules.codegen.conversion import narrow
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, unravel
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, VirtualTensor, as_type, lane, pack
from tvm_acl_fusion.schedules.ops import TensorInfo


@dataclass(frozen=True)
class Prologue(VirtualTensor):
    operators: EpilogueWriter
    info: TensorInfo

    def seen_as(self, info: TensorInfo) -> "Prologue":
        return replace(self, info=info)

    def load(self, offset: Expr, lanes: int) -> Expr:
        """Seen as int32, the tensor is K-packed, and the offset counts words."""
        (stored,), is_packed = self.operators.epilogue.outputs, self.info.dtype == "int32"
        per_word = 4 // replace(stored, shape=()).nbytes if is_packed else 1
        row, column = (let(x) for x in unravel(let(offset * per_word, "element"), (0, stored.shape[-1])))
        values, width = [], min(lanes * per_word, VECTOR)
        for first in range(0, lanes * per_word, width):
            (result,) = self.operators.results(row, column + first, filled(0, width), width)
            result = result if stored.dtype == "float16" else narrow(result, stored, self.operators.codegen.math)
            result = let(result)
            values += [lane(result, i) for i in range(width)]
        if not is_packed:
            return pack(values)
        words = [pack(values[i : i + per_word]) for i in range(0, len(values), per_word)]
        if stored.dtype == "float16":
            return pack([tirx.call_pure_extern("int32", "word_of_halves", word) for word in words])
        return pack(
            [
                as_type(word, "int32") if per_word == 1 else tirx.call_pure_extern("int32", "as_int", word)
                for word in words
            ]
        )
