"""A pytest plugin that tells pytest-xdist how to divide the tests, and reports what was slowest.

One worker runs all the tests of a group, since they share ranks, a Ray cluster or a Spark session.
A group is a file, or one of `_FOLDER_GROUPS`. The Makefile has the options that go with it.
"""

import os
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

_TESTS = Path(__file__).resolve().parents[1] / "tests"

#: The files of each of these share fixtures that are slow to start.
_FOLDER_GROUPS = (
    "adapters/horovod_alias",
    "adapters/jax_adapter",
    "adapters/mxnet_adapter",
    "adapters/pytorch",
    "adapters/spark_adapter",
    "adapters/tensorflow_adapter",
    "core",
    "cuda",
    "doctor",
    "neon",
    "ray_jobs",
    "torch_distributed",
)
#: These start first, so that none of them is still running when the other workers have finished.
_LONGEST_FIRST = (
    "core",
    "torch_distributed",
    "adapters/spark_adapter",
    "communicator/test_faults.py",
    "cuda",
    "ray_jobs",
    "adapters/pytorch",
    "adapters/keras_adapter/test_keras.py",
    "adapters/tensorflow_adapter",
    "adapters/jax_adapter",
    "adapters/jax_distributed/test_processes.py",
    "manual/test_examples.py",
    "runtime/test_elastic.py",
    "runtime/test_ssh.py",
    "runtime/test_failures.py",
    "install/test_install.py",
)
# Tests mostly wait, so there are more workers than CPUs. Each worker imports every framework.
_WORKERS_PER_CPU = 2
_MOST_WORKERS = 8
_SLOWEST_SHOWN = 20


def group_of(path: Path) -> str:
    """Return the name of the group that holds a test file."""
    name = Path(os.path.relpath(path, _TESTS))
    folders = (folder for folder in _FOLDER_GROUPS if name.is_relative_to(folder))
    return next(folders, name.as_posix())


@pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    """Start no more workers than there are groups, and none for a single group."""
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    files = [
        file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])
    ]
    groups = len(set(map(group_of, files)))
    most = min(_WORKERS_PER_CPU * len(os.sched_getaffinity(0)), _MOST_WORKERS)
    return min(groups, most) if groups > 1 else 0


@pytest.hookimpl(wrapper=True)  # type: ignore[untyped-decorator]
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, None, None]:
    # Before xdist reads the marks. The tests' own are for the finer groups of `scripts/test-gpu`.
    for item in items:
        for node in item.listchain():
            node.own_markers = [mark for mark in node.own_markers if mark.name != "xdist_group"]
        item.add_marker(pytest.mark.xdist_group(group_of(item.path)))
    yield
    # After pytest has ordered the tests by their fixtures, which a stable sort keeps.
    places = {group: place for place, group in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(group_of(item.path), len(places)))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    seconds: Counter[str] = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
    if len(seconds) > 1:
        terminalreporter.section("slowest files")
        for file, total in seconds.most_common(_SLOWEST_SHOWN):
            terminalreporter.line(f"{total:6.0f} s  {file}")
