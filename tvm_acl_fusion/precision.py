"""The precisions that a user may ask for."""

from tvm_acl_fusion.errors import InputError


def check_precision(precision: str | None) -> None:
    if precision not in (None, "fp32"):
        raise InputError(f"the precision {precision!r} is not supported: kernels compute in fp32, so leave it out")
