"""Draws the results of compare.py as one chart, with a row for each comparison.

python benchmarks/chart.py first.json second.json > chart.svg
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

Report = dict[str, Any]

_MARGIN, _LETTER, _COLUMN, _LONGEST_BAR = 16, 8, 228, 116
_HEADER, _ROW, _BAR = 62, 54, 17
_UNITS = {"solo": "decoded tokens/s", "batch": "tokens/s, in and out", "prefill": "tokens/s"}
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #59636e }
.strong { font-weight: 600; fill: #1f2328 }
.page { fill: #fff } .ours { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 } .strong { fill: #f0f6fc }
  .page { fill: #0d1117 } .ours { fill: #4493f8 } .peer { fill: #59636e }
}
"""


def draw(reports: Sequence[Report]) -> str:
    names = [name for name in _UNITS if any(name in report["workloads"] for report in reports)]
    letters = max(len(report[side]["name"]) for report in reports for side in ("ours", "peer"))
    labels = 2 * _MARGIN + _LETTER * letters
    width, height = labels + _COLUMN * len(names), _HEADER + _ROW * len(reports)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' height="{height}">',
        "<title>Tokens per second of ftcluster and its peers</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
    ]
    for row, report in enumerate(reports):
        top = _HEADER + _ROW * row
        parts.append(_text(_MARGIN, top, report["ours"]["name"], strong=True))
        parts.append(_text(_MARGIN, top + _BAR + 2, report["peer"]["name"]))
    for column, name in enumerate(names):
        parts += _column(labels + _COLUMN * column, name, reports)
    return "\n".join([*parts, "</svg>\n"])


def _column(left: int, name: str, reports: Sequence[Report]) -> Iterator[str]:
    """All the bars of a workload are to one scale."""
    yield _text(left, 12, name, strong=True)
    yield _text(left, 30, _UNITS[name])
    rows = {i: r["workloads"][name] for i, r in enumerate(reports) if name in r["workloads"]}
    best = max(result[side]["median"] for result in rows.values() for side in ("ours", "peer"))
    for row, result in rows.items():
        for place, side in enumerate(("ours", "peer")):
            top, speed = _HEADER + _ROW * row + (_BAR + 2) * place, result[side]["median"]
            length = round(_LONGEST_BAR * speed / best)
            label = f"{speed:,.0f}" + (f" ({result['ratio']:.1f}x)" if side == "ours" else "")
            yield f'<rect class="{side}" x="{left}" y="{top}" width="{length}" height="{_BAR}"/>'
            yield _text(left + length + 6, top, label, strong=side == "ours")


def _text(left: int, top: int, text: str, *, strong: bool = False) -> str:
    kind = ' class="strong"' if strong else ""
    return f'<text x="{left}" y="{top + 13}"{kind}>{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="from compare.py --json")
    print(draw([json.loads(file.read_text()) for file in parser.parse_args().files]), end="")
