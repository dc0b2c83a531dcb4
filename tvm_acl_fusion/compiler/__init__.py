"""From a Relax module to code: fuse, lower the rest, generate, link."""

from tvm_acl_fusion.runtime import ffi  # noqa: F401  (before `tvm`, which would import PyTorch)
