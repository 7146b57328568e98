"""The wheels that `make wheels` built, and new environments that have them and no compiler."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from spawning import JOB_VARIABLES
from user_shell import USER_ENV

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def wheel():
    """`wheel(pattern)` is the one file of that name."""

    def find(pattern):
        found = list(ROOT.glob(f"dist/wheels/{pattern}.whl"))
        assert len(found) == 1, f"dist/wheels needs one {pattern}.whl: run `make wheels`"
        return found[0]

    return find


class Environment:
    """Its commands run outside the checkout, with only its own programs on PATH."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "env"
        self.python = self.prefix / "bin/python"
        self.variables = {
            name: value
            for name, value in USER_ENV.items()
            if not name.startswith((*JOB_VARIABLES, "LD_"))
        }
        self.variables |= {"PATH": str(self.prefix / "bin"), "XDG_CONFIG_HOME": str(folder)}
        shutil.copytree(ROOT / "examples", folder / "examples")

    def start(self, *command, **variables):
        env = self.variables | variables
        return subprocess.Popen(
            command, cwd=self.folder, env=env, stdout=subprocess.PIPE, text=True
        )

    def run(self, *command, seconds=300, **variables):
        process = self.start(*command, **variables)
        try:
            output, _ = process.communicate(timeout=seconds)
        finally:
            # Not SIGKILL, so that a launcher ends its ranks.
            process.terminate()
        assert process.returncode == 0, output
        return output

    def install(self, *requirements):
        self.run(self.python, "-m", "pip", "install", *requirements, seconds=900)

    def install_commlib(self, wheel):
        for compiler in ("cc", "c++", "gcc", "g++", "clang++"):
            assert not shutil.which(compiler, path=self.variables["PATH"])
        is_oldest = self.run(self.python, "--version").startswith("Python 3.11.")
        self.install(
            wheel("commlib-*-cp311-*" if is_oldest else "commlib-*-abi3-*"), "scikit-learn"
        )
        return self

    def doctor(self, *options):
        """Return the findings. The command fails if one of them is an error."""
        return json.loads(self.run("commlib", "doctor", "--json", *options))["findings"]


def _as_user(*command):
    return subprocess.check_output(command, env=USER_ENV, text=True, timeout=900)


@pytest.fixture(scope="module")
def new_environment(tmp_path_factory, wheel):
    """`new_environment("venv")` has the system's Python. Any other kind is a conda match spec."""
    made = []

    def create(kind):
        made.append(environment := Environment(tmp_path_factory.mktemp("user")))
        if kind == "venv":
            _as_user("python3", "-m", "venv", environment.prefix)
        else:
            tool = _as_user(ROOT / "scripts/environment", "tool").strip()
            channels = ["--override-channels", "-c", "conda-forge"]
            _as_user(tool, "create", "--yes", "-p", environment.prefix, *channels, kind, "pip")
        return environment.install_commlib(wheel)

    yield create
    # PyTorch takes gigabytes, and pytest keeps the folders of its last runs.
    for environment in made:
        shutil.rmtree(environment.prefix, ignore_errors=True)
