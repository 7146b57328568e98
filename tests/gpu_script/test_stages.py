"""How `scripts/test-gpu` runs and judges a stage, on a host that is said to have a GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
from spawning import eventually, state_of

from tools.gpu_tests import build, host, process, runner, stages
from tools.gpu_tests.results import summary
from tools.gpu_tests.runner import ROOT, Runner

HEADER = "import os, subprocess, sys, time, pytest\npytestmark = pytest.mark.gpu\n"


@pytest.fixture
def run_stage(tmp_path, monkeypatch):
    """Runs a stage whose one test file has this source. Returns its result and its output."""
    monkeypatch.setattr(host, "gpu_architectures", lambda: ["sm_90"])
    monkeypatch.setattr(build, "python_variables", lambda _: {"PYTHONUNBUFFERED": "1"})
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")

    def run(source, workers=1, builds=True, seconds=300, write=lambda _: None):
        stage = stages.Stage("trial", ("test_it.py",), workers)
        monkeypatch.setattr(stages, "STAGES", (stage,))
        monkeypatch.setattr(Runner, "_build", lambda *_: builds)
        (tmp_path / "test_it.py").write_text(HEADER + textwrap.dedent(source))
        output = []
        each = Runner(tmp_path, tmp_path, seconds=seconds, tests=tmp_path)
        return each.run(stage, lambda text: (output.append(text), write(text))), "".join(output)

    return run


@pytest.mark.parametrize("workers", [1, 2])
def test_each_outcome_is_counted_and_explained(run_stage, workers, monkeypatch):
    if workers > 1 and not importlib.util.find_spec("xdist"):
        pytest.skip("pytest-xdist is not installed")
    monkeypatch.setenv("TEST_DEADLINE", "2")
    monkeypatch.setattr(runner, "_SECONDS_FOR_STACKS", 2)
    source = """
        @pytest.fixture
        def spoiled():
            yield
            raise OSError("in the teardown")
        def test_passes(): assert os.environ["TEST_NEEDS_GPU"]
        def test_fails(): raise ValueError("a wrong sum")
        def test_hangs(): time.sleep(60)
        def test_skips(): pytest.skip("no TensorFlow")
        def test_fails_late(spoiled): pass
    """
    result, output = run_stage(source, workers)
    text = summary([result])
    assert re.search(r"trial +1 +3 +1 +0 +\d+  FAILED: not every test passed\n$", text)
    assert "skipped 1: no TensorFlow" in text
    assert "test_fails: ValueError: a wrong sum" in text
    assert "test_hangs: Failed: Timeout" in text
    assert 'raise ValueError("a wrong sum")' in output


@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ("def test_a(): pass\ndef test_b(): pytest.skip()", None),
        ("def test_a(): pytest.skip()", "no test ran"),
        ("def test_a(): pass\ndef test_b(): os._exit(0)", "not every test passed"),
        ("import absent_module", "not every test passed"),
        ("", "pytest ended with status 5"),
    ],
)
def test_only_a_stage_that_ran_tests_to_their_end_succeeds(run_stage, source, failure):
    assert run_stage(source)[0].failure == failure


def test_no_test_runs_after_a_failed_build(run_stage):
    result, _ = run_stage("def test_a(): pass", builds=False)
    assert (result.failure, result.tests) == ("the build failed", {})


def test_a_late_stage_is_stopped_with_all_that_it_started(run_stage, tmp_path, monkeypatch):
    source = f"""
        import signal
        def test_first(): pass
        def test_deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.symlink(str(rank.pid), "{tmp_path}/pid")
            rank.wait()
        def test_never(): pass
    """
    shown, now = [], process.time.monotonic

    def pass_the_deadline_once_it_hangs(text):
        shown.append(text)
        if "test_first PASSED" in "".join(shown) and (tmp_path / "pid").is_symlink():
            clock = type("Clock", (), {"monotonic": lambda: now() + 400, "sleep": lambda _: None})
            monkeypatch.setattr(process, "time", clock)

    monkeypatch.setattr(process, "GRACE_SECONDS", 0.2)
    result, _ = run_stage(source, write=pass_the_deadline_once_it_hangs)
    assert result.failure == "it was stopped after 300 s"
    assert (result.count("passed"), result.count("unfinished")) == (1, 2)
    assert result.seconds < 300
    eventually(lambda: state_of(int(os.readlink(tmp_path / "pid"))) is None)


def test_a_stage_ends_within_eight_minutes():
    assert runner.STAGE_SECONDS + 2 * process.GRACE_SECONDS < 8 * 60


def test_each_file_with_gpu_tests_is_in_one_stage():
    tests = ROOT / "tests"
    staged = [path for stage in stages.STAGES for path in stages.files_of(stage, tests)]
    assert len(staged) == len(set(staged))
    marked = {
        path
        for path in tests.rglob("*.py")
        if "pytest.mark.gpu" in path.read_text() and path.parent.name != "gpu_script"
    }
    # A fixture may mark any test beside it.
    folders = [path.parent for path in marked if path.name == "conftest.py"]
    marked |= {path for folder in folders for path in folder.glob("test_*.py")}
    assert {path for path in marked if path.name != "conftest.py"} <= set(staged)
    assert all(stages.files_of(stage, tests) for stage in stages.STAGES if stage.patterns)


def test_the_build_is_for_the_hosts_gpus_and_its_nccl_wheel(tmp_path, monkeypatch):
    for name in ("CUDAARCHS", "NCCL_ROOT"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "nvidia/nccl/include").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/include/nccl.h").touch()
    (tmp_path / "nvidia_nccl_cu13-2.28.9.dist-info").mkdir()
    metadata = "Name: nvidia-nccl-cu13\nVersion: 2.28.9\n"
    (tmp_path / "nvidia_nccl_cu13-2.28.9.dist-info/METADATA").write_text(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert build.build_variables([])["CUDAARCHS"] == "sm_90"
    variables = build.build_variables(["sm_86", "sm_80", "sm_86"])
    assert variables["CUDAARCHS"] == "sm_80 sm_86"
    assert variables["NCCL_ROOT"] == str(tmp_path / "nvidia/nccl")
    monkeypatch.setenv("NCCL_ROOT", "mine")
    assert build.build_variables([])["NCCL_ROOT"] == "mine"


def test_the_driver_names_the_architectures(tmp_path):
    if not shutil.which(compiler := os.environ.get("CC", "cc")):
        pytest.skip("there is no C compiler for the stand-in driver")
    source = ROOT / "tests/doctor/fakes/driver.c"
    subprocess.run(
        [compiler, "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True
    )
    code = "from tools.gpu_tests import host; print(*host.gpu_architectures())"
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "GPUS": "90 120"}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert found == "sm_90 sm_120\n"
