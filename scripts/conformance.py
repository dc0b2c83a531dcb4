"""Runs ONNX's node cases through `acl.backend`, and writes the results into docs/operators.md.

Each case runs as ONNX ships it; with its parameters (every input but the first) made constant, as they are in an
exported model; and so again with the first input's dimensions free, unless the case expands an operator.
The exit status is 1 if any result is wrong or any case crashes.
"""

import argparse
import functools
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator
from rich.progress import track

import tvm_acl_fusion as acl
from tvm_acl_fusion.backend import Backend
from tvm_acl_fusion.frontend.table import OPERATORS
from tvm_acl_fusion.hardware.cores import usable_cores

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARKER = "<!-- scripts/conformance.py writes the rest of this page. -->"
OUTCOMES = ("right", "as reference", "refused", "wrong", "crashed")
FAULTS = ("wrong", "crashed")
FORMS = ("As shipped", "Parameters constant", "Dimensions free")


@functools.cache
def node_cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        cases = collect_testcases(None)
    # The stored values of these are one generator's draws.
    return [case for case in cases if not any(x.op_type.startswith("Random") for x in model_of(case).graph.node)]


def model_of(case: TestCase) -> onnx.ModelProto:
    assert case.model is not None
    return case.model


def _array(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _difference(results: Iterable[np.ndarray], expected: Iterable[Any], case: TestCase) -> str:
    """How the results depart from the expected values, at the case's own tolerances; empty if they do not."""
    try:
        for result, wanted in zip(results, map(_array, expected), strict=True):
            if result.dtype.kind == "f":
                np.testing.assert_allclose(result, np.asarray(wanted), case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(result, np.asarray(wanted), strict=True)
    except AssertionError as error:
        return str(error)
    return ""


def run_case(case: TestCase, target: str, form: str) -> tuple[str, str]:
    """One of `OUTCOMES`, and the reason."""
    ((inputs, expected),) = case.data_sets or ()
    model = onnx.ModelProto()
    model.CopyFrom(model_of(case))
    feeds = {}
    for index, (declared, value) in enumerate(zip(model.graph.input, map(_array, inputs), strict=True)):
        if form != FORMS[0] and index and declared.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
        else:
            feeds[declared.name] = value
            for size in declared.type.tensor_type.shape.dim if form == FORMS[2] else ():
                size.Clear()
    try:
        results = Backend.prepare(model, target=target).run(feeds)
    except acl.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    difference = _difference(results, expected, case)
    if not difference:
        return "right", ""
    # An expanded case keeps the expected values of the operator that it spells out, which may be more
    # exact than its own nodes can be. What those nodes must give is then for ONNX's evaluator to say.
    if "_expanded" in case.name:
        with np.errstate(all="ignore"):
            reference: Any = ReferenceEvaluator(model).run(None, feeds)
        if _difference(reference, expected, case) and not _difference(results, reference, case):
            return "as reference", difference
    return "wrong", difference


def _run_forms(index: int, target: str, forms: Sequence[str]) -> dict[str, tuple[str, str]]:
    case, results = node_cases()[index], dict[str, tuple[str, str]]()
    for form in forms:
        if form == FORMS[1] and FORMS[0] in results and len(model_of(case).graph.input) <= 1:
            results[form] = results[FORMS[0]]
        elif form != FORMS[2] or "_expanded" not in case.name:
            results[form] = run_case(case, target, form)
    return results


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def _report(cases: list[TestCase], outcomes: dict[tuple[str, str], str], target: str) -> str:
    names = defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name:
            names[model_of(case).graph.node[-1].op_type].append(case.name)

    def right(operator: str, form: str) -> int:
        return sum(outcomes[name, form] == "right" for name in names[operator])

    def attributes(operator: str) -> str:
        allowed = sorted(OPERATORS[operator].allowed.items())
        shown = [f"`{name}`" + (f" ({', '.join(v)})" if v and v != ["0", "1"] else "") for name, v in allowed]
        return ", ".join(shown)

    totals = {form: Counter(outcomes.get((case.name, form)) for case in cases) for form in FORMS}
    summary = [[form, *(totals[form][outcome] for outcome in OUTCOMES)] for form in FORMS]
    rows = [[op, attributes(op), len(names[op]), *(right(op, form) for form in FORMS[:2])] for op in sorted(OPERATORS)]
    missing = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - set(OPERATORS))
    return (
        f"\n\n## Conformance\n\nThe {len(cases):,} node cases of onnx {onnx.__version__} that draw no random numbers, "
        "at their own tolerances, by "
        f"`python scripts/conformance.py --target {target} --write`.\n"
        "The parameters of a case are all its inputs but the first. With free dimensions they are constant too, and "
        "the first input declares no size; that row leaves out the cases that expand an operator into others. "
        "*As reference* counts the cases whose stored "
        "values ONNX's own evaluator misses too, and whose result here is that evaluator's.\n\n"
        + _table(["", *map(str.capitalize, OUTCOMES)], summary)
        + "\n## Supported operators\n\nThe counts leave out the cases that expand an operator into others.\n\n"
        + _table(["Operator", "Attributes", "Cases", "Right as shipped", "Right with parameters constant"], rows)
        + f"\n## Unsupported operators\n\n{', '.join(missing)}, and the rest of other domains.\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--verbose", action="store_true", help="print the reason for every case that is not right")
    parser.add_argument("--form", action="append", choices=FORMS, help="run only this form")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    scope.add_argument("--write", action="store_true", help=f"update {PAGE.name}")
    arguments = parser.parse_args()
    if arguments.write and arguments.form:
        parser.error("--write needs all the forms")

    chosen = {i: case for i, case in enumerate(node_cases()) if re.search(arguments.only, case.name)}
    cases, outcomes = list(chosen.values()), dict[tuple[str, str], str]()
    run = functools.partial(_run_forms, target=arguments.target, forms=arguments.form or FORMS)
    with ProcessPoolExecutor(usable_cores()) as pool:
        for case, results in zip(cases, track(pool.map(run, chosen), "Node cases", len(cases)), strict=True):
            for form, (outcome, reason) in results.items():
                outcomes[case.name, form] = outcome
                if outcome in FAULTS or (reason and arguments.verbose):
                    print(f"{outcome}: {case.name} ({form.lower()}): {' '.join(reason.split())[:400]}", flush=True)
    for form in arguments.form or FORMS:
        counts = Counter(outcomes.get((case.name, form)) for case in cases)
        print(f"{form}: {', '.join(f'{counts[outcome]} {outcome}' for outcome in OUTCOMES)}")
    if arguments.write:
        PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + _report(cases, outcomes, arguments.target))
    return int(any(outcome in FAULTS for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
