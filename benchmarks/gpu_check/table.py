"""The one table, in Markdown."""

from enum import StrEnum
from typing import NamedTuple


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
    verdict: Verdict = Verdict.NONE


def checked(subject: str, result: str, passed: bool) -> Line:
    return Line(subject, result, Verdict.PASSED if passed else Verdict.FAILED)


def against_target(subject: str, result: str, share: float, whole: str, target: float) -> Line:
    result = f"{result}: {share:.0%} of {whole} (target {target:.0%})"
    return Line(subject, result, Verdict.MET if share >= target else Verdict.MISSED)


def render(lines: list[Line]) -> str:
    heading = ("Check", "Result", "Verdict")
    widths = [max(map(len, column)) for column in zip(heading, *lines, strict=True)]
    rows = [heading, ["-" * width for width in widths], *lines]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
