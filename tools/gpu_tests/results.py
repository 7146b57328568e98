"""The result of each stage, and the table that summarises them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_OUTCOMES = ("passed", "failed", "skipped", "unfinished")
# Often only the end of the output is seen, so the summary must stay short.
_MOST_LISTED = 12


@dataclass
class Result:
    stage: str
    #: The outcome of each test, and its reason.
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: What went wrong outside the tests.
    problem: str | None = None
    seconds: float = 0.0

    def read(self, path: Path) -> None:
        """Read what `recorder` wrote. A failure overrides any other outcome of that test."""
        for line in path.read_text().split("\n")[:-1]:
            test, outcome, reason = json.loads(line)
            known = self.tests.get(test, ("unfinished",))[0]
            if known == "unfinished" or (outcome == "failed" and known != "failed"):
                self.tests[test] = outcome, reason

    def count(self, outcome: str) -> int:
        return sum(each == outcome for each, _ in self.tests.values())

    @property
    def failure(self) -> str | None:
        if self.problem:
            return self.problem
        if self.count("failed") or self.count("unfinished"):
            return "not every test passed"
        return None if self.count("passed") else "no test ran"


def summary(results: Sequence[Result]) -> str:
    lines = [line for result in results for line in _details(result)]
    lines += ["", _row("stage", [*_OUTCOMES, "seconds"], "result")]
    for result in results:
        cells = [*map(result.count, _OUTCOMES), round(result.seconds)]
        status = f"FAILED: {result.failure}" if result.failure else "ok"
        lines.append(_row(result.stage, cells, status))
    return "\n".join(lines) + "\n"


def _row(stage: str, cells: Sequence[object], status: str) -> str:
    return f"{stage:<10}{''.join(f'{cell:>11}' for cell in cells)}  {status}"


def _details(result: Result) -> list[str]:
    skips = Counter(reason for outcome, reason in result.tests.values() if outcome == "skipped")
    lines = [f"{result.stage}: skipped {count}: {reason}" for reason, count in skips.items()]
    for wanted in ("failed", "unfinished"):
        tests = [(test, why) for test, (outcome, why) in result.tests.items() if outcome == wanted]
        for test, reason in tests[:_MOST_LISTED]:
            lines.append(": ".join(filter(None, [result.stage, f"{wanted} {test}", reason])))
        if len(tests) > _MOST_LISTED:
            lines.append(f"{result.stage}: {len(tests) - _MOST_LISTED} more {wanted}")
    return lines
