"""build-locally.py, in a copy of the feedstock, with stand-ins for the programs that it runs."""

import json
import os
import platform
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="it expects the linux-64 configurations to be native"
)

ROOT = Path(__file__).parents[2]
CPU, CUDA12, CUDA13 = (f"linux_64_cuda_compiler_version{v}" for v in ("None", "12.9", "13.0"))
ARM = "linux_aarch64_cuda_compiler_versionNone"


class Feedstock:
    def __init__(self, folder):
        self.root = folder / "my checkout"
        for name in (".ci_support", ".scripts", "environments", "recipe", "scripts", "tools"):
            shutil.copytree(ROOT / name, self.root / name)
        for name in (".gitignore", "build-locally.py", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root)
        self.channel = self.root / "build_artifacts"
        self.command = [sys.executable, self.root / "build-locally.py"]

        programs = folder / "bin"
        programs.mkdir()
        stand_in = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("stand_in.py"))])
        for name in ("micromamba", "docker"):
            (programs / name).write_text(f'#!/bin/sh\nexec {stand_in} "$0" "$@"\n')
            (programs / name).chmod(0o755)
        self._calls = folder / "calls"
        self._calls.touch()
        self.variables = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "DEV_CACHE": str(folder / "cache"),
            "CALLS": str(self._calls),
        }

    def run(self, *arguments, status=0, **variables):
        done = subprocess.run(
            [*self.command, *arguments],
            cwd=self.root.parent,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if status else done.stdout

    def calls(self, key=None, program=None):
        calls = map(json.loads, self._calls.read_text().split("\n")[:-1])
        return [c for c in calls if (not key or key in c) and program in (None, c["program"])]

    def packages(self):
        return {path.stem for path in self.channel.glob("*/*") if path.suffix != ".log"}

    def record_release(self, version):
        recipe = self.root / "recipe" / "meta.yaml"
        recipe.write_text(
            re.sub(r'set version = ".*"', f'set version = "{version}"', recipe.read_text())
        )


@pytest.fixture
def feedstock(tmp_path):
    return Feedstock(tmp_path)


def packages_of(*devices, frameworks=("jax", "pytorch", "tensorflow")):
    cells = {f"commlib-{name}-1.0-{device}_h0_0" for name in frameworks for device in devices}
    return {"libcommlib-1.0-h0_0", "commlib-keras-1.0-h0_0", *cells}


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_piped_list_has_one_name_a_line_and_needs_no_conda(feedstock):
    names = feedstock.run("--list", DEV_TOOL="venv").splitlines()
    assert sorted(names) == sorted(path.stem for path in ROOT.glob(".ci_support/*.yaml"))
    assert feedstock.run("--list", "--all").splitlines() == [CPU, CUDA12, CUDA13]
    assert feedstock.run("--list", "--filter", "aarch64*None").splitlines() == [ARM]


def test_a_terminal_gets_a_table(feedstock):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal:
        subprocess.run([*feedstock.command, "--list", "cuda129"], stdout=terminal, timeout=60)
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += screen.read(4096)
    assert re.search(rf"{CUDA12} +cuda129 +12.9 +jax, pytorch, tensorflow", shown.decode())


@pytest.mark.parametrize(
    ("arguments", "devices"),
    [
        ([], ["cpu"]),
        (["linux_64_"], ["cpu"]),
        ([CUDA13], ["cuda130"]),
        ([f".ci_support/{CUDA13}.yaml"], ["cuda130"]),
        (["cuda129", "cpu", CUDA12], ["cpu", "cuda129"]),
        (["--filter", "cuda1*"], ["cuda129", "cuda130"]),
        (["--filter", "cuda"], ["cuda129", "cuda130"]),
        (["--all"], ["cpu", "cuda129", "cuda130"]),
    ],
)
def test_choosing_configurations(feedstock, arguments, devices):
    feedstock.run(*arguments)
    assert feedstock.packages() == packages_of(*devices)
    assert len(feedstock.calls("sources")) == len(devices)


def test_one_cell_ends_with_its_table_and_install_command(feedstock):
    pins = feedstock.root / ".ci_support" / f"{CUDA12}.yaml"
    before = pins.read_text()
    feedstock.channel = feedstock.root.parent / "it's $here"
    output = feedstock.run("cuda129", "--framework", "jax", "--output", "it's $here")

    assert feedstock.packages() == packages_of("cuda129", frameworks=["jax"])
    assert pins.read_text() == before
    assert "cuda129: building commlib-jax\n" in output
    assert re.search(r"^commlib-jax +1\.0 +cuda129_h0_0 +linux-64 ", output, re.MULTILINE)
    install = ["conda", "install", "-c", str(feedstock.channel), "-c", "conda-forge", "commlib-jax"]
    assert shlex.split(output.splitlines()[-1]) == install
    assert "Packaging libcommlib" in (feedstock.channel / "logs" / f"{CUDA12}.log").read_text()
    assert "linux-64/libcommlib-1.0-h0_0.conda" in feedstock.calls("indexed")[-1]["indexed"]


def test_every_package_is_tested_once(feedstock):
    feedstock.run("--all")
    words = [call["arguments"] for call in feedstock.calls() if "--test" in call["arguments"]]
    tested = [Path(word).stem for call in words for word in call if word.endswith(".conda")]
    assert sorted(tested) == sorted(packages_of("cpu", "cuda129", "cuda130"))


def test_only_packages_that_passed_reach_the_channel(feedstock):
    old = feedstock.channel / "linux-64" / "commlib-jax-1.0-cuda129_h0_0.conda"
    old.parent.mkdir(parents=True)
    old.write_text("old")
    message = feedstock.run("--all", FAIL="test 12.9", status=1)

    assert feedstock.packages() == packages_of("cpu") | {old.stem}
    assert old.read_text() == "old"
    assert "the cause of the failure of test 12.9" in message
    assert str(feedstock.channel / "logs" / f"{CUDA12}.log") in message

    # What the failed run left behind must not pass for new.
    feedstock.run("cuda129")
    assert old.read_text() == "new"


def test_a_cell_that_the_builder_skipped_is_an_error(feedstock):
    assert "made no commlib-tensorflow" in feedstock.run(FAIL="skip", status=1)
    assert feedstock.packages() == set()


def test_boa_gets_an_environment_of_its_own(feedstock):
    feedstock.run("--builder", "boa")
    assert feedstock.packages() == packages_of("cpu")
    assert not feedstock.calls(program="conda-build")
    (build,) = feedstock.calls("sources", "conda-mambabuild")
    made = [call["arguments"] for call in feedstock.calls(program="micromamba")]
    assert any("boa" in words and build["variables"]["CONDA_PREFIX"] in words for words in made)


def test_the_build_sees_new_files_and_not_ignored_ones(feedstock):
    subprocess.run(["git", "init", "--quiet", feedstock.root], check=True, timeout=60)
    (feedstock.root / "new.cpp").touch()
    (feedstock.root / "stale.so").touch()
    feedstock.run()
    (build,) = feedstock.calls("sources")
    assert "new.cpp" in build["sources"]
    assert "stale.so" not in build["sources"]


def test_only_the_option_selects_the_release(feedstock):
    feedstock.record_release("0.0.0")
    assert "no release is recorded" in feedstock.run("--release", status=1)
    feedstock.record_release("1.0")
    feedstock.run("--release")
    feedstock.run(COMMLIB_SOURCE="release")
    builds = feedstock.calls("sources")
    assert [build["variables"]["COMMLIB_SOURCE"] for build in builds] == ["release", ""]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["cuda99"], {}, f"no configuration 'cuda99'.*cuda129.*{CUDA13}"),
        (["--filter", "osx"], {}, "'osx' matches none of"),
        (["--framework", "mxnet"], {}, "no framework 'mxnet': choose from jax, pytorch"),
        (["cpu", "--all"], {}, "but not both"),
        ([ARM], {}, "use a linux-aarch64 machine, or --docker"),
        ([], {"DEV_TOOL": "venv"}, "found no conda tool.*Miniforge"),
        ([], {"DEV_TOOL": "nothing"}, "DEV_TOOL is 'nothing'"),
        ([], {"DEV_CACHE": "with space"}, "set DEV_CACHE to a path without spaces"),
        (["--output", "calls"], {}, "Not a directory"),
        (["--docker"], {"FAIL": "engine"}, "Cannot connect.*Leave out --docker"),
    ],
)
def test_a_bad_request_is_explained_before_any_work(feedstock, arguments, variables, message):
    assert re.search(message, feedstock.run(*arguments, status=1, **variables), re.DOTALL)
    assert not feedstock.calls(program="micromamba")
    assert not feedstock.channel.exists()


@pytest.mark.parametrize("text", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout(feedstock, text):
    assert "is not a positive number" in feedstock.run(f"--timeout={text}", status=2)


def test_a_build_that_hangs_is_stopped(feedstock):
    message = feedstock.run("--timeout=0.25", HANG="build cpu", status=1)
    assert "was stopped after 0.25 minutes" in message
    (hung,) = feedstock.calls("pids")
    wait_until(lambda: all(map(has_ended, hung["pids"])))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_build_and_frees_the_checkout(feedstock, number):
    variables = feedstock.variables | {"HANG": "test cpu"}
    with subprocess.Popen(feedstock.command, env=variables) as first:
        try:
            (hung,) = wait_until(lambda: feedstock.calls("pids"))
            assert "already being built" in feedstock.run(status=1)
        finally:
            first.send_signal(number)
        assert first.wait(30) == 128 + number
    wait_until(lambda: all(map(has_ended, hung["pids"])))
    assert feedstock.packages() == set()
    feedstock.run()


def test_the_hand_over_to_conda_smithys_docker_script(feedstock):
    feedstock.run(ARM, "--docker", "--framework", "pytorch")
    assert feedstock.packages() == packages_of("cpu", frameworks=["pytorch"])

    (run,) = feedstock.calls("visible")
    words = run["arguments"]
    inside = {
        words[i + 1]: run["variables"].get(words[i + 1]) for i, w in enumerate(words) if w == "-e"
    }
    image, _, script = words[-3:]
    assert "aarch64" in image
    assert script in run["visible"]
    assert f"{inside['COMMLIB_SOURCE']}/pyproject.toml" in run["visible"]
    assert (inside["CONFIG"], inside["UPLOAD_PACKAGES"]) == (ARM, "False")
    assert "-it" not in words


def test_a_failure_in_docker_publishes_nothing(feedstock):
    assert "the cause of the failure" in feedstock.run("--docker", FAIL="test cpu", status=1)
    assert feedstock.packages() == set()
