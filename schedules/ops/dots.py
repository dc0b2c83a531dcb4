"""Dot-product instructions, which multiply the narrow values packed in two 32-bit words and add up the products."""

from dataclasses import dataclass

from tvm_acl_fusion.schedules.ops.tensors import TensorInfo


@dataclass(frozen=True)
class Dot:
    """The types of a micro-kernel's two operands and of its accumulators."""

    name: str
    source: str
    weights: str
    accumulator: str
    vector: int = 1  # words that are loaded together
    kr: int = 0  # values along K that lie together in a column of packed weights, if that is not one word

    @property
    def pack(self) -> int:
        """The number of values in a word."""
        return 4 // TensorInfo((), self.source).nbytes if self.is_packed else 1

    @property
    def is_packed(self) -> bool:
        """Whether the micro-kernel reads its operands as int32 words."""
        return self not in (FLOAT32, FLOAT16)

    def packed_k(self, k: int) -> int:
        """The number of words that hold `k` values, rounded up to whole vectors."""
        return -(-k // (self.pack * self.vector)) * self.vector


FLOAT32 = Dot("", "float32", "float32", "float32")  # an FMA
FLOAT16 = Dot("f16", "float16", "float16", "float16")  # an FMA whose partial sums move to float32 every few steps
U8S8 = Dot("u8s8", "uint8", "int8", "int32")
S8S8 = Dot("s8s8", "int8", "int8", "int32")
S16 = Dot("s16", "int16", "int16", "int32")  # exact on any device, for any zero point of the weights
BF16 = Dot("bf16", "bfloat16", "bfloat16", "float32")
SMULL = Dot("smull", "int8", "int8", "int32", kr=2)  # adds two products in int16, so no weight may be −128
SMMLA = Dot("smmla", "int8", "int8", "int32", 2, kr=8)
BFMMLA = Dot("bfmmla", "bfloat16", "bfloat16", "float32", 2, kr=4)
MMA = Dot("mma", "float16", "float16", "float32", 4)  # NVIDIA's tensor cores
MMA_TF32 = Dot("mma_tf32", "float32", "float32", "float32", 4)  # with the precision of float16 and the range of float32

TENSOR_CORE_DOTS = (MMA, MMA_TF32)
# FMAs whose vectors hold kr values along K for each column, so that few columns fill all the lanes.
SPLIT_K_DOTS = tuple(Dot(f"f32x{kr}", "float32", "float32", "float32", kr, kr) for kr in (2, 4, 8, 16))
DOTS = {
    dot.name: dot
    for dot in (FLOAT32, FLOAT16, U8S8, S8S8, S16, BF16, SMULL, SMMLA, BFMMLA, *TENSOR_CORE_DOTS, *SPLIT_K_DOTS)
}
