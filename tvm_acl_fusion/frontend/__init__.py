"""ONNX to Relax: a model is either converted faithfully, with static shapes, or refused by node name."""

from tvm_acl_fusion.frontend.model import import_model
from tvm_acl_fusion.frontend.reader import own_precision, read_model, signature

__all__ = ["import_model", "own_precision", "read_model", "signature"]
