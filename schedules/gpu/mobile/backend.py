"""Loads, stores and thread grids for GPUs with few registers and costly addresses."""

from copy import copy
from typing import Self

from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.mobile.addressing import address_of
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, VECTOR_TYPES, load_at, store_at

_REGISTERS_FOR_VALUES = 40  # of a Mali thread's 64; addresses and the operands in flight take the rest


class MobileCodegen(GpuCodegen):
    shares_terms = True

    def _load(self, tensor: Argument, offset: Expr, lanes: int) -> Expr:
        if tensor.info.dtype not in VECTOR_TYPES:
            return super()._load(tensor, offset, lanes)
        return load_at(address_of(tensor, offset), tensor.info.dtype, lanes)

    def _store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        if tensor.info.dtype not in VECTOR_TYPES:
            return super()._store(tensor, offset, value)
        return store_at(address_of(tensor, offset), tensor.info.dtype, self._narrowed(value, tensor))

    def holding(self, vectors: int) -> Self:
        narrower = copy(self)
        narrower.point_lanes = next((n for n in (VECTOR, 2) if n * vectors <= _REGISTERS_FOR_VALUES), 1)
        return narrower
