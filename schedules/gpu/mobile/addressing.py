"""Cheap addresses, and weights as images.

These GPUs have 32-bit ALUs. To widen an index, scale it and add it to a 64-bit base takes them about as long as the
multiplications that the load feeds.
"""

import math
from collections.abc import Iterator

import numpy as np
from tvm import ir, tirx

from tvm_acl_fusion.schedules.codegen.builder import Argument, Array, let, run, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, load_at
from tvm_acl_fusion.schedules.ops.dims import Size, to_tir

_ADDRESS = "uint64"  # only ever an argument, so its type is never printed; TVM would cast a handle to private memory


def _item_size(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def address_of(tensor: Argument, offset: Expr) -> Expr:
    """Scales the offset in 32 bits, if the tensor is known to be under 4 GiB. Any tensor of 16-bit values is."""
    info = tensor.info
    size = _item_size(info.buffer_dtype)
    if size > 2 and (info.is_symbolic or info.nbytes >= 2**32):
        return tensor.address(offset)
    return tirx.call_extern(_ADDRESS, "element", tensor.buffer.data, to_tir(offset), size)


def fits_an_offset(count: Size) -> bool:
    """Whether the bytes of so many values are known to fit int32."""
    return isinstance(count, int) and 4 * count < 2**31


def either(condition: Expr, first: Expr, second: Expr) -> Expr:
    """One of two addresses."""
    return first if condition is True else tirx.call_extern(_ADDRESS, "either", condition, first, second)


class Pointer:
    """A pointer to values of one type, which advances. `numbers` counts those of one kernel."""

    def __init__(self, numbers: Iterator[int], address: Expr, dtype: str) -> None:
        self._number, self._size = next(numbers), _item_size(dtype)
        self._run("new_pointer", address)

    def _run(self, macro: str, argument: Expr) -> None:
        run(tirx.call_extern("int32", macro, self._number, argument))

    def _bytes(self, count: Expr) -> Expr:
        """A count in TIR must be one that `fits_an_offset`."""
        if isinstance(count, ir.Expr):
            return tirx.call_pure_extern("uint32", "(uint)", count * self._size)
        return tirx.convert(to_tir(count)).astype("int64") * self._size

    def load(self, offset: Size, dtype: str, lanes: int) -> Expr:
        """`offset` counts the pointer's own values, whatever the type of those that are loaded."""
        return load_at(tirx.call_extern(_ADDRESS, "after", self._number, self._bytes(offset)), dtype, lanes)

    def advance(self, count: Size) -> None:
        self._run("advance", self._bytes(count))


class WeightReader:
    """Reads packed weights along their rows, from a buffer or from an image with one row of texels for each.

    A texel is four float32, halves or words. Halves arrive as float32, unless they are read `as_words`.
    """

    def __init__(self, weights: Argument, row_length: Size, is_image: bool, as_words: bool = False) -> None:
        self._weights, self._row_length, self._is_image = weights, row_length, is_image
        self._dtype, self._pack = ("int32", 2) if as_words else (weights.info.dtype, 1)
        self._texel = VECTOR * self._pack
        if is_image:
            size = row_length // self._texel, math.prod(weights.info.shape) // row_length
            run(tirx.call_extern("int32", f"image_of_{self._dtype}", weights.buffer.data, *size))

    def seek(self, numbers: Iterator[int], row: Expr, column: Expr) -> None:
        """Starts at a column that is a multiple of the values in one load."""
        address = address_of(self._weights, row * self._row_length + column)
        if self._is_image:
            self._x, self._y = Array.allocate("x", 1, dtype="int32"), let(opaque(tirx.convert(row)), "y")
            self._x[0] = tirx.convert(column // self._texel)
            address = tirx.call_extern(_ADDRESS, "image_or_buffer", 0, address)
        self._pointer = Pointer(numbers, address, self._weights.info.dtype)

    def load(self, offset: int, lanes: int) -> Expr:
        from_buffer = self._pointer.load(offset, self._dtype, lanes // self._pack)
        if not self._is_image:
            return from_buffer
        texel = tirx.call_pure_extern("int32x2", "(int2)", self._x[0] + offset // self._texel, self._y)
        dtype, function = ("int32", "read_imagei") if self._dtype == "int32" else ("float32", "read_imagef")
        from_image = tirx.call_extern(vector_type(VECTOR, dtype), function, self._weights.buffer.data, texel)
        return tirx.call_extern(from_image.ty, "image_or_buffer", from_image, from_buffer)

    def advance(self, count: int) -> None:
        self._pointer.advance(count)
        if self._is_image:
            self._x[0] += count // self._texel
