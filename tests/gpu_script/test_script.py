"""`scripts/test-gpu` itself, where no GPU is visible."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TESTING_STAGES = ["core", "torch", "frameworks", "network", "bench"]


def script(folder, *words, python=sys.executable, prefix=(), env=os.environ):
    command = [*prefix, ROOT / "scripts/test-gpu", "--folder", folder / "build", *words]
    own = {"PYTHON": str(python), "OUT": str(folder / "out"), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=env | own, cwd=folder, capture_output=True, text=True)


def results_of(done):
    return dict(re.findall(r"^(\w+)(?: +\d+){5}  (.*)", done.stdout, re.M))


def test_each_stage_fails_and_says_that_there_is_no_gpu(tmp_path):
    done = script(tmp_path, *TESTING_STAGES)
    assert done.returncode == 1
    assert list(results_of(done)) == TESTING_STAGES
    for stage, status in results_of(done).items():
        assert status.startswith("FAILED: there is no GPU: ")
        assert status in (tmp_path / f"out/{stage}.log").read_text()


def test_an_unknown_stage(tmp_path):
    done = script(tmp_path, "everything")
    assert done.returncode == 2
    assert "choose from build, core, torch, frameworks, network, bench" in done.stderr


def test_a_python_that_cannot_build(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = script(tmp_path, "build", python=tmp_path / "bare/bin/python", env=env)
    assert (done.returncode, results_of(done)) == (1, {"build": "FAILED: the build failed"})
    assert "lacks nanobind and scikit-build-core" in done.stdout


@pytest.mark.install
@pytest.mark.thorough
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("nanobind", [2, 3])
def test_it_builds_with_no_network_in_a_plain_venv(tmp_path, nanobind):
    nvcc = Path("/usr/local/cuda/bin/nvcc")
    if not nvcc.exists():
        pytest.skip(f"there is no {nvcc}")
    offline = ["unshare", "--net"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("a network namespace needs root and unshare")
    cuda = re.search(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))[1]
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages += [f"nanobind=={nanobind}.*", f"nvidia-nccl-cu{cuda}==2.28.9"]
    packages += ["scikit-build-core", "cmake", "ninja"]
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", "--no-compile", *packages], check=True)
    before = {path: path.lstat().st_mtime_ns for path in venv.rglob("*")}

    # Nothing of conda's: its variables name its compilers and its libraries.
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    done = script(tmp_path, python=python, prefix=offline, env=env)
    found = results_of(done)
    assert found.pop("build") == "ok", done.stdout + done.stderr
    assert list(found) == TESTING_STAGES
    assert all("there is no GPU" in status for status in found.values())
    assert f"nanobind {nanobind}." in done.stdout
    assert "architectures 90-real\n" in done.stdout
    assert re.search(f"loads {re.escape(str(venv))}/.*/nvidia/nccl/lib/libnccl.so.2", done.stdout)
    assert {path: path.lstat().st_mtime_ns for path in venv.rglob("*")} == before

    (site,) = tmp_path.glob("build/*/site")
    check = [python, "-m", "commlib", "bench", "all", "--sizes=1KiB", "--rounds=1"]
    subprocess.run(check, env=env | {"PYTHONPATH": str(site)}, check=True, timeout=150)
    shutil.rmtree(venv)
