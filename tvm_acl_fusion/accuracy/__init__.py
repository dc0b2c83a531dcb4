"""Quantises a model, and measures what int8 or a narrow precision costs in accuracy."""

from tvm_acl_fusion.runtime import ffi

ffi.import_compiler()
