"""The channel that build-locally.py filled, and the tools that built it."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / "scripts" / "environment"
# conda-build's tests inherit these, and the test environment's compilers have set them.
COMPILER_VARIABLES = re.compile(r"CC|CXX|CPP|.*FLAGS|CMAKE_.*|CONDA_BUILD_.*|COMMLIB_.*")


def _run(*command, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if not COMPILER_VARIABLES.fullmatch(k)}
    done = subprocess.run(
        command, env=inherited | variables, capture_output=True, text=True, timeout=1100
    )
    assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
    return done


@pytest.fixture(scope="session")
def conda_tool():
    tool = _run(ENVIRONMENT, "tool").stdout.strip()
    if tool == "venv":
        pytest.skip("it needs micromamba, mamba or conda")
    return tool


@pytest.fixture(scope="session")
def in_feedstock(conda_tool):
    """Runs a command in the feedstock environment, with the package cache of the builds."""
    home = _run(ENVIRONMENT, "home").stdout.strip()
    defaults = {
        "CONDA_PKGS_DIRS": os.environ.get("CONDA_PKGS_DIRS", f"{home}/conda-pkgs"),
        "CONDA_LOCAL_REPODATA_TTL": "3600",
        "CONDA_REGISTER_ENVS": "false",
    }

    def run(*command, **options):
        return _run(ENVIRONMENT, "run", "feedstock", *command, **defaults | options)

    return run


@pytest.fixture(scope="session")
def abi3audit(conda_tool):
    """Audits modules against the stable ABI of Python 3.12."""
    command = ENVIRONMENT, "run", "abi3audit", "abi3audit", "--assume-minimum-abi3=3.12"
    return lambda *modules: _run(*command, "--strict", "--report", *modules, check=False)


class Channel:
    """`packages` has this version's records. Of two that differ only in hash, it has the newer."""

    def __init__(self, path):
        self.path = path
        self.version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        records = [
            record | {"path": index.with_name(file)}
            for index in path.glob("*/repodata.json")
            for file, record in json.loads(index.read_text())["packages.conda"].items()
            if record["version"] == self.version
        ]
        self.packages = {
            (record["name"], re.sub(r"_?h[0-9a-f]{7}_\d+$", "", record["build"])): record
            for record in sorted(records, key=lambda record: record["timestamp"])
        }

    def pin(self, name, flavor=""):
        return f"{name} {self.version} {self.packages[name, flavor]['build']}"


@pytest.fixture(scope="session")
def channel(tmp_path_factory):
    built = ROOT / "build_artifacts"
    if not (built / "noarch" / "repodata.json").exists():
        pytest.skip("there is no channel: `make packages` or `make matrix` builds it")
    # A copy, because micromamba cannot read a channel whose path holds a space.
    return Channel(shutil.copytree(built, tmp_path_factory.mktemp("channel") / "channel"))
