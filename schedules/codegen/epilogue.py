"""Turns an epilogue into expressions. Every root, method and back end comes through here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.ops import Epilogue


def evaluate(epilogue: Epilogue, root: Expr | None, inputs: Sequence[Expr], math: Math, lanes: int = 1) -> list[Expr]:
    """The values to store, from the root's result and the epilogue's inputs at one position."""
    values: list[Expr] = [value if value is None else math.let(value) for value in (root, *inputs)]
    in_halves = root is not None and str(root.ty.dtype).startswith("float16")

    def literal(operand: Expr) -> Expr:
        value = math.literal(operand)
        return filled(opaque(value).astype("float16") if in_halves else value, lanes)

    for step in epilogue.steps:
        operands = [values[operand] if isinstance(operand, int) else literal(operand) for operand in step.operands]
        if step.op.to:
            result = math.cast(operands[0], operands[0].ty.dtype.with_lanes(1), step.op.to)
        else:
            if step.op.name not in ("add", "mul") and step.operands[:1] == step.operands[1:]:
                # TVM would fold x − x and x == x, which is wrong for NaN.
                operands[1] = math.let(operands[1])
            result = math.apply(step.op.name, operands)
        values.append(math.let(result))
    return [values[result] for result in epilogue.results]


def suits_halves(epilogue: Epilogue) -> bool:
    """Whether it only adds and compares values that are then stored as halves, so that float16 loses little."""
    return (
        all(step.op.name in ("add", "sub", "relu", "clamp", "min", "max") for step in epilogue.steps)
        and all(tensor.dtype == "float16" for tensor in epilogue.outputs)
        and all(tensor.dtype in ("float16", "float32") for tensor in epilogue.inputs)
    )


def is_addend(epilogue: Epilogue, index: int) -> bool:
    """Whether this input is added to a product."""
    products = {nth for nth, x in enumerate(epilogue.steps, len(epilogue.inputs) + 1) if x.op.name == "mul"}
    sums = (step.operands for step in epilogue.steps if step.op.name == "add")
    return any(index + 1 in operands and products.intersection(operands) for operands in sums)


def without_bias(epilogue: Epilogue) -> tuple[int, Epilogue] | None:
    """If it starts by adding a float for each column: the index of that input, and the epilogue from then on."""
    if not epilogue.steps or epilogue.steps[0].op.name != "add":
        return None
    (first, *rest), biased = epilogue.steps, len(epilogue.inputs) + 1
    others = [operand for operand in first.operands if operand != 0]
    uses = [*epilogue.results, *(operand for step in rest for operand in step.operands)]
    if len(others) != 1 or not isinstance(others[0], int) or 0 in uses:
        return None
    bias, columns = epilogue.inputs[others[0] - 1], epilogue.outputs[0].shape[-1]
    if bias.quantization or bias.view or bias.size != columns or bias.shape[-1:] != (columns,):
        return None

    def renumbered(value: Any) -> Any:
        return value if not isinstance(value, int) or value < biased else 0 if value == biased else value - 1

    steps = tuple(replace(step, operands=tuple(map(renumbered, step.operands))) for step in rest)
    return others[0] - 1, replace(epilogue, results=tuple(map(renumbered, epilogue.results)), steps=steps)
