"""A sample of ONNX's node cases. scripts/conformance.py runs them all."""

import runpy
from pathlib import Path

import pytest

from tvm_acl_fusion.frontend.table import OPERATORS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "conformance.py"))


@pytest.fixture(scope="module")
def cases():
    by_operator = {}
    for case in SCRIPT["node_cases"]():
        if "_expanded" not in case.name:
            by_operator.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return by_operator


# ONNX has no case of these whose inputs and outputs are tensors. test_exports.py checks them.
@pytest.mark.parametrize(
    "operator",
    sorted(x for x in OPERATORS if "Sequence" not in x.replace("ReverseSequence", "") and not x.startswith("Random")),
)
def test_first_accepted_case_is_right(operator, cases):
    outcomes = (SCRIPT["run_case"](case, "cpu", "Parameters constant") for case in cases[operator])
    assert next((outcome for outcome in outcomes if outcome[0] != "refused"), "all refused") == ("right", "")


def test_the_manual_lists_every_operator():
    page = SCRIPT["PAGE"].read_text()
    assert [operator for operator in OPERATORS if f"\n| {operator} |" not in page] == []
