"""The precisions that a user may ask for, and how close each keeps a model's outputs."""

from collections.abc import Mapping
from typing import Any

from tvm_acl_fusion.errors import InputError

LIMITS = {"fp32": 1e-4, "fp16": 1e-2, "fp16-fast": 5e-2, "bf16": 5e-2}  # of the largest output


def check_precision(precision: str | None) -> None:
    if precision not in (None, *LIMITS):
        raise InputError(
            f"the precision {precision!r} is not supported; choose from {', '.join(LIMITS)}, "
            "or leave it out for the model's own, as for a quantised model"
        )


def precision_of(plan: Mapping[str, Any]) -> str:
    return str(plan.get("precision", "fp32"))  # older files do not say
