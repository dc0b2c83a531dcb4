"""From a Relax module to code: fuse, lower the rest, generate, link."""

from tvm_acl_fusion.runtime import ffi

ffi.import_compiler()
