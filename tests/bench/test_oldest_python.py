"""A peer's worker runs on Python 3.9, with nothing but NumPy and the peer."""

import pytest

from commlib.cli import main
from tools.release.programs import ENVIRONMENT, run


def environment(*arguments):
    return run(ENVIRONMENT, *arguments, minutes=10, capture=True)


def test_the_worker_gets_as_far_as_importing_the_peer(capsys):
    if environment("tool") == "venv":
        pytest.skip("needs a conda tool, to install Python 3.9")
    prefix = environment("path", "peer-oldest")
    options = ["--sizes=8B", "--rounds=1", "--buffers=reused", f"--peer=openmpi={prefix}"]
    assert main(["bench", "allreduce", *options]) == 0
    assert "No module named 'mpi4py'" in " ".join(capsys.readouterr().out.split())
