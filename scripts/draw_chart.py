"""Draws docs/speed.svg from docs/performance.md.

    python scripts/draw_chart.py

Each table with a row "geometric mean" is one panel, titled by the heading above it. Each column whose name holds
"speed-up" is one series of bars.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
MEAN = "geometric mean"
COLOURS = ["#1f6feb", "#e08a1e", "#1a7f37", "#8250df"]
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR_HEIGHT, ROW_GAP, MARGIN = 440, 190, 190, 11, 5, 16


@dataclass(frozen=True)
class Panel:
    title: str
    series: list[str]
    rows: list[tuple[str, list[float | None]]]  # a label, and its speed-up in each series that has one


def _speed_up(cell: str) -> float | None:
    number = re.search(r"(\d+(?:\.\d+)?)×", cell)
    return float(number[1]) if number else None


def _panel(title: str, names: list[str], rows: list[list[str]]) -> Panel:
    columns = [i for i, name in enumerate(names) if "speed-up" in name.lower()]
    if not columns:
        sys.exit(f"the table under {title!r} has a {MEAN}, but no column of speed-ups")
    # Columns of one name are told apart by the column before each, as in "One thread, ms".
    series = [names[i - 1].removesuffix(", ms") if names.count(names[i]) > 1 else names[i] for i in columns]
    shows_inputs = names[1].lower() == "input" and len({row[1] for row in rows if row[0] != MEAN}) > 1
    labels = [" ".join(row[: 1 + shows_inputs]).strip() for row in rows]
    return Panel(
        title, series, [(x, [_speed_up(row[i]) for i in columns]) for x, row in zip(labels, rows, strict=True)]
    )


def read_panels(page: str) -> Iterator[Panel]:
    title = ""
    for paragraph in re.sub(r"(?ms)^```.*?^```", "", page).split("\n\n"):
        lines = paragraph.strip().splitlines()
        if paragraph.lstrip().startswith("#"):
            title = lines[0].lstrip("# ")
        table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
        if any(row[0] == MEAN for row in table):
            yield _panel(title, table[0], table[2:])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR_HEIGHT - 1}" fill="{colour}"/>'


def _draw_panel(panel: Panel, scale: float) -> tuple[list[str], int]:
    """Its shapes, and its height."""
    shapes, y = [_text(0, 14, panel.title, 'font-size="14" font-weight="bold"')], 24
    if len(panel.series) > 1:
        for name, colour in zip(panel.series, COLOURS, strict=False):
            shapes += [_bar(LABEL_WIDTH, y, BAR_HEIGHT - 1, colour), _text(LABEL_WIDTH + 15, y + 9, name)]
            y += BAR_HEIGHT + 2
        y += ROW_GAP
    top, figures = y, []
    for label, values in panel.rows:
        weight = 'font-weight="bold"' if label == MEAN else ""
        shapes.append(
            _text(LABEL_WIDTH - 6, y + len(values) * BAR_HEIGHT / 2 + 3, label, f'text-anchor="end" {weight}')
        )
        for value, colour in zip(values, COLOURS, strict=False):
            if value is not None:
                shapes.append(_bar(LABEL_WIDTH, y, value * scale, colour))
                place = LABEL_WIDTH + max(value, 1) * scale + 4  # clear of the line
                figures.append(_text(place, y + 9, f"{value:.2f}×", f'font-size="10" {weight}'))
            y += BAR_HEIGHT
        y += ROW_GAP
    shapes.append(f'<path d="M{LABEL_WIDTH + scale:.1f} {top - 2}V{y - 2}" stroke="#1f2328" stroke-dasharray="3 2"/>')
    return shapes + figures, y + MARGIN


def draw(panels: list[Panel]) -> str:
    """In two columns, on one scale. The white card reads on a dark page too."""
    scale = LONGEST_BAR / max(value or 1 for panel in panels for _, values in panel.rows for value in values)
    shapes = [_text(MARGIN, 22, "Speed-up: longer is better, and the dashed line is the peer", 'fill="#59636e"')]
    heights = [34, 34]
    for panel in panels:
        column = heights.index(min(heights))
        parts, height = _draw_panel(panel, scale)
        shapes += [f'<g transform="translate({MARGIN + column * PANEL_WIDTH} {heights[column]})">', *parts, "</g>"]
        heights[column] += height
    size = f'width="{2 * PANEL_WIDTH + MARGIN}" height="{max(heights)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([start, f'<rect {size} rx="8" fill="#fff"/>', *shapes, "</svg>\n"])


def main() -> None:
    if not (panels := list(read_panels((DOCS / "performance.md").read_text()))):
        sys.exit(f"docs/performance.md has no table with a row {MEAN!r}")
    (DOCS / "speed.svg").write_text(draw(panels))


if __name__ == "__main__":
    main()
