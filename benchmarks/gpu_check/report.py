"""The file that a user attaches to a report. It is written anew after each part."""

import os
import re
import socket
import textwrap
from pathlib import Path

from benchmarks.gpu_check.table import Outcome, Verdict, render

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value is a switch, such as TOKENIZERS_PARALLELISM=false
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")


class Report:
    def __init__(self, path: Path, names: list[str]) -> None:
        self._path, self._names = path, names
        self._outcomes: list[Outcome] = []
        self._write()

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._outcomes.sort(key=lambda each: self._names.index(each.name))
        self._write()

    @property
    def passed(self) -> bool:
        return not (self._failed or self._missing)

    def table(self) -> str:
        return render(self._redacted())

    def summary(self) -> str:
        verdicts = [line.verdict for outcome in self._outcomes for line in outcome.lines]
        passed, failed, skipped = map(
            verdicts.count, (Verdict.PASSED, Verdict.FAILED, Verdict.SKIPPED)
        )
        summary = f"Checks: {passed} passed, {failed} failed, {skipped} skipped."
        if self._failed:
            summary += f" To run the failures again: --only {' '.join(self._failed)}."
        if self._missing:
            summary += f" Not run: {', '.join(self._missing)}."
        return summary

    @property
    def _failed(self) -> list[str]:
        return [outcome.name for outcome in self._outcomes if outcome.failed]

    @property
    def _missing(self) -> list[str]:
        done = {outcome.name for outcome in self._outcomes}
        return [name for name in self._names if name not in done]

    def _redacted(self) -> list[Outcome]:
        return [
            outcome._replace(
                lines=[line._replace(result=redact(line.result)) for line in outcome.lines],
                logs={name: redact(text) for name, text in outcome.logs.items()},
            )
            for outcome in self._outcomes
        ]

    def _write(self) -> None:
        times = ", ".join(f"{each.name} {each.seconds:.0f}" for each in self._outcomes)
        sections = ["# gpu_check", self.summary(), self.table(), f"Seconds taken: {times}"]
        for outcome in self._redacted():
            for name, text in outcome.logs.items():
                if text.strip():
                    sections += [f"## {outcome.name}: {name}", textwrap.indent(text, "    ")]
        self._path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def redact(text: str) -> str:
    """Without the environment's secrets, logins in URLs, the home folder and the host's name."""
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>")
    text = _URL_LOGIN.sub("<secret>@", text)
    if home := os.environ.get("HOME", "").rstrip("/"):
        text = text.replace(f"{home}/", "~/")
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "<host>", text)
