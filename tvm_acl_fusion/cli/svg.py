"""Draws a fusion plan as SVG, laid out by Graphviz. Steps that follow each other with no branch share a box."""

from collections import Counter
from typing import Any

from tvm_acl_fusion.cli.console import printable

_CHARACTERS = 60  # in a line of a box
_FUSED, _LEFT_TO_TVM = "#dcefe0", "#fbe8d3"

Step = dict[str, Any]


def _escaped(text: str) -> str:
    """Graphviz reads backslashes and HTML entities in a label."""
    return printable(text).replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;")


def _line(step: Step) -> str:
    shape = "×".join(map(str, step.get("shape", ())))
    text = " → ".join(step["ops"]) if "ops" in step else f"{step['op']} (left to TVM)"
    room = _CHARACTERS - len(shape)
    return f"{step['step']}  {text if len(text) <= room else text[: room - 1] + '…'}  {shape}"


def _details(step: Step) -> str:
    return f"{step['step']} {step.get('method') or step.get('reason') or ''}: {', '.join(step['nodes'])}"


def _boxes(steps: list[Step]) -> list[list[Step]]:
    readers = Counter(source for step in steps for source in step["after"])
    boxes: dict[int, list[Step]] = {}  # by their last step
    for step in steps:
        source = step["after"][0] if len(step["after"]) == 1 and readers[step["after"][0]] == 1 else None
        continues = source in boxes and ("ops" in boxes[source][0]) == ("ops" in step)
        boxes[step["step"]] = [*(boxes.pop(source) if source is not None and continues else ()), step]
    return list(boxes.values())


def draw(plan: dict[str, Any]) -> str:
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, name="plan", ranksep=0.18, nodesep=0.2)
    graph.node_attr.update(
        shape="box", style="rounded,filled", fontname="sans-serif", fontsize=10, height=0, color="#666666"
    )
    graph.edge_attr.update(arrowsize=0.6, color="#666666")
    boxes = _boxes(sorted([*plan["groups"], *plan["unfused"]], key=lambda step: step["step"]))
    for box in boxes:
        graph.add_node(
            box[-1]["step"],
            label="".join(f"{_escaped(_line(step))}\\l" for step in box),
            tooltip="\\n".join(_escaped(_details(step)) for step in box),
            fillcolor=_FUSED if "ops" in box[0] else _LEFT_TO_TVM,
        )
    graph.add_edges_from((source, box[-1]["step"]) for box in boxes for source in box[0]["after"])
    return str(graph.draw(format="svg", prog="dot").decode())
