#!/usr/bin/env python3
"""Draws docs/benchmarks.svg from the race tables in docs/benchmarks.md, so that the figures stand in one place."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent.parent / "docs"
# Headings in the tables, and in the chart.
COLUMNS = {"Decode": "Decode", "Read 1,024": "Read 1,024", "Read 8,192": "Read 8,192", "Turn, ms": "Agent's turn"}
LABEL_WIDTH, COLUMN_WIDTH, ROW_HEIGHT, TOP, PIXELS_PER_UNIT = 250, 160, 28, 62, 24
STYLE = """text { font: 13px sans-serif; fill: #1f2328 } .head { font-weight: bold } rect { fill: #2f7fc1 }
.page { fill: #fff } line { stroke: #1f2328; stroke-dasharray: 3 2 }"""


@dataclass
class Race:
    label: str
    ratios: dict[str, float]


def races(page: str) -> Iterator[Race]:
    """One for each arrangement. A "Ratio to" row, against a further setting of the peer, replaces the one before."""
    model, arrangement, headings = "", "", list[str]()
    found: dict[str, Race] = {}
    for line in page.splitlines():
        cells = [cell.strip(" *") for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            model = line.removeprefix("## ")
        elif cells[:1] == ["Tokens a second"]:
            headings, arrangement = cells, "Cores alone"
        elif line.startswith("| **"):
            arrangement = cells[0]
        elif cells and (cells[0] == "Ratio" or cells[0].startswith("Ratio to")):
            ratios = {heading: float(cell) for heading, cell in zip(headings[1:], cells[1:], strict=True) if cell}
            label = f"{model}, {arrangement[0].lower()}{arrangement[1:]}"
            found[label] = Race(label, ratios)
    yield from found.values()


def shapes(rows: list[Race]) -> Iterator[str]:
    caption = "Times as fast as llama.cpp (dashed), on stand-in models and an H200"
    yield f'<text x="8" y="20" class="head">{caption}</text>'
    for index, row in enumerate(rows):
        yield f'<text x="8" y="{TOP + index * ROW_HEIGHT + 14}">{escape(row.label)}</text>'
    for column, (heading, title) in enumerate(COLUMNS.items()):
        left = LABEL_WIDTH + column * COLUMN_WIDTH
        yield f'<text x="{left}" y="{TOP - 12}" class="head">{escape(title)}</text>'
        for index, row in enumerate(rows):
            if ratio := row.ratios.get(heading):
                top, width = TOP + index * ROW_HEIGHT, round(ratio * PIXELS_PER_UNIT)
                yield f'<rect x="{left}" y="{top}" width="{width}" height="19"/>'
                yield f'<text x="{left + width + 5}" y="{top + 14}">{ratio:.2f}</text>'
        peer = left + PIXELS_PER_UNIT
        yield f'<line x1="{peer}" x2="{peer}" y1="{TOP - 4}" y2="{TOP + len(rows) * ROW_HEIGHT - 4}"/>'


def main() -> None:
    rows = list(races((DOCS / "benchmarks.md").read_text(encoding="utf-8")))
    width, height = LABEL_WIDTH + len(COLUMNS) * COLUMN_WIDTH, TOP + len(rows) * ROW_HEIGHT + 4
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%"/>',
        *shapes(rows),
        "</svg>\n",
    ]
    (DOCS / "benchmarks.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
