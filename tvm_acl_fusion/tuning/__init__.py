"""Finds each layer's fastest method and config on a device, and saves them as records."""

from tvm_acl_fusion.runtime import ffi

ffi.import_compiler()
