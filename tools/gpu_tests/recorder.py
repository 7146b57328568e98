"""A pytest plugin that records each outcome at once, since pytest may be stopped before its end."""

import json
from collections.abc import Sequence
from pathlib import Path

import pytest

_LONGEST_REASON = 160


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="append each outcome to this file, as JSON")


def pytest_configure(config: pytest.Config) -> None:
    # Workers of xdist send their reports to the main process.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)  # type: ignore[untyped-decorator]
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        for test in ids:
            self._record(test, "unfinished")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record_problem(report)

    @pytest.hookimpl(trylast=True)  # type: ignore[untyped-decorator]
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._record_problem(report)
        elif report.when == "call":
            self._record(report.nodeid, "passed")

    def _record_problem(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
        else:
            lines = [line for line in report.longreprtext.splitlines() if line.strip("E ")]
            errors = [line[1:] for line in lines if line.startswith("E ")] or lines or [""]
            # A rank's stderr follows its exception.
            reason = next((line for line in errors[::-1] if "Error: " in line), errors[-1])
        self._record(report.nodeid, report.outcome, reason.strip()[:_LONGEST_REASON])
        if report.failed:
            terminal = self._config.get_terminal_writer()
            terminal.line(f"\n{report.longreprtext}")
            for title, text in report.sections:
                terminal.line(f"--- {title}\n{text}")

    def _record(self, test: str, outcome: str, reason: str = "") -> None:
        with self._config.getoption("outcomes").open("a") as file:
            print(json.dumps([test, outcome, reason]), file=file)
