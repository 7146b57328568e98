"""How `make test` divides the tests among its workers."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tools import parallel_tests

TESTS = Path(__file__).resolve().parent


def test_the_listed_groups_exist():
    for group in (*parallel_tests._FOLDER_GROUPS, *parallel_tests._LONGEST_FIRST):
        assert (TESTS / group).exists(), group
        assert parallel_tests.group_of(TESTS / group) == group


@pytest.mark.parametrize(
    ("paths", "workers"),
    [
        (["test_harness.py::test_one"], 0),
        (["core"], 0),
        (["core/test_api.py", "core/test_fuzz.py"], 0),
        (["core", "test_harness.py"], 2),
    ],
)
def test_there_are_no_more_workers_than_groups(paths, workers):
    config = SimpleNamespace(args=[str(TESTS / path) for path in paths])
    assert parallel_tests.pytest_xdist_auto_num_workers(config) == workers


def test_make_test_install_collects_every_install_test():
    marked = {
        path.relative_to(TESTS).parts[0]
        for path in TESTS.glob("*/**/*.py")
        if "mark.install" in path.read_text()
    }
    # That of tests/gpu_script is thorough too, so `make test-thorough` runs it.
    assert marked - {"gpu_script"} == {"feedstock", "install"}
