"""What a part finds, and the table in Markdown that shows it."""

import textwrap
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

_WIDEST_CELL = 400  # characters. The logs have all of a long error.


class Verdict(StrEnum):
    NONE = ""
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    MET = "target met"
    MISSED = "target missed"


class Line(NamedTuple):
    subject: str
    result: str
    verdict: str = Verdict.NONE


class Outcome(NamedTuple):
    """Of one part. `logs` has the end of each log, if it failed."""

    name: str
    lines: list[Line]
    seconds: float
    logs: dict[str, str]

    @property
    def failed(self) -> bool:
        return any(line.verdict == Verdict.FAILED for line in self.lines)


def checked(subject: str, result: str, passed: bool) -> Line:
    return Line(subject, result, Verdict.PASSED if passed else Verdict.FAILED)


def against_target(subject: str, result: str, share: float, whole: str, target: float) -> Line:
    result = f"{result}: {share:.0%} of {whole} (target {target:.0%})"
    return Line(subject, result, Verdict.MET if share >= target else Verdict.MISSED)


def render(outcomes: Sequence[Outcome]) -> str:
    """The result comes last and is not padded, since some are long."""
    heading = ["Part", "Check", "Verdict", "Result"]
    rows = [
        [_cell(text) for text in (outcome.name, line.subject, line.verdict, line.result)]
        for outcome in outcomes
        for line in outcome.lines
    ]
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    widths[-1] = len(heading[-1])
    rule = ["-" * width for width in widths]
    cells = (map(str.ljust, row, widths) for row in [heading, rule, *rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _cell(text: str) -> str:
    return textwrap.shorten(text, _WIDEST_CELL).replace("|", r"\|")
