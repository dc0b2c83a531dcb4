"""The precisions that a user may ask for, and how close each keeps a model's outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

from tvm_acl_fusion.errors import InputError

LIMITS = {"fp32": 1e-4, "fp16": 1e-2, "fp16-fast": 5e-2, "bf16": 5e-2}  # of the largest output


def check_precision(precision: str | None) -> None:
    if precision not in (None, *LIMITS):
        raise InputError(
            f"the precision {precision!r} is not supported; choose from {', '.join(LIMITS)}, "
            "or leave it out for the model's own, as for a quantised model"
        )


def node_names(keep_fp32: Iterable[str]) -> tuple[str, ...]:
    """One name, or several, in a form that does not depend on their order."""
    names = [keep_fp32] if isinstance(keep_fp32, str) or not isinstance(keep_fp32, Iterable) else list(keep_fp32)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"keep_fp32 must be a list of node names, not {keep_fp32!r}")
    return tuple(sorted(set(names)))


def precision_of(plan: Mapping[str, Any]) -> str:
    return str(plan.get("precision", "fp32"))  # older files do not say


def buffer_dtype(dtype: str) -> str:
    """NumPy has no bfloat16."""
    return "uint16" if dtype == "bfloat16" else dtype
