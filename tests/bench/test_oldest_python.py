"""A peer's worker runs on Python 3.9, with nothing but NumPy and the peer."""

import subprocess
from pathlib import Path

import pytest

from commlib.cli import main

ENVIRONMENT = Path(__file__).parents[2] / "scripts" / "environment"


def environment(*arguments):
    return subprocess.check_output([ENVIRONMENT, *arguments], text=True, timeout=600).strip()


def test_the_worker_gets_as_far_as_importing_the_peer(capsys):
    if environment("tool") == "venv":
        pytest.skip("needs a conda tool, to install Python 3.9")
    prefix = environment("path", "peer-oldest")
    options = ["--sizes=8B", "--rounds=1", "--buffers=reused", f"--peer=openmpi={prefix}"]
    assert main(["bench", "allreduce", *options]) == 0
    assert "No module named 'mpi4py'" in " ".join(capsys.readouterr().out.split())
