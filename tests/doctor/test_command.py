"""The command as a whole: this installation, awkward variables, and what is printed."""

import importlib.metadata
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
from gpus import require_gpu
from spawning import COMMLIB

import commlib
from commlib import _core
from commlib.doctor.diagnose import is_installed

SECRET = "correct-horse"


def test_this_installation(diagnose_for_real):
    report = diagnose_for_real()
    assert report.status == 0, report.text
    assert (report.json["format"], report.json["commlib"]) == (1, commlib.__version__)
    assert "portable" in report.expect("core.kernels", "ok")["data"]["kernels"]
    packages = importlib.metadata.packages_distributions()
    for name in ("torch", "tensorflow", "jax", "keras"):
        [finding] = report.all(f"frameworks.{name}")
        assert finding["data"]["installed"] == bool(find_spec(name))
        for package in packages.get(name, []):
            assert finding["data"]["version"].startswith(importlib.metadata.version(package))
    if find_spec("jax"):
        report.expect("frameworks.jax_distributed", "ok", "XLA's CPU collectives")
    with_ucx = _core.check_plugin("ucx")[1] is None
    for transport in ["shm", "tcp", *["ucx"] * with_ucx]:
        report.expect(f"self-test.{transport}", "ok", f"over {transport}")


@pytest.mark.gpu
def test_real_gpus(diagnose_for_real):
    require_gpu()
    report = diagnose_for_real()
    assert report.status == 0, report.text
    assert all(each["data"]["code"] for each in report.all("cuda.device"))
    assert {each["status"] for each in report.all("self-test.cuda")} == {"ok"}


def test_inside_another_job(installation):
    job = {"RANK": 3, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "SLURM_STEP_NUM_TASKS": 8}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": installation.spawner.port}
    job |= {"COMMLIB_LAUNCHER": "junk", "TORCHELASTIC_RUN_ID": "x", "COMMLIB_KERNEL": "Portable"}
    report = installation.add_torch().diagnose(self_test=True, **job)
    report.expect("frameworks.torch", "ok")
    assert report.expect("self-test.shm", "ok")["data"]["kernel"] == "portable"
    assert report.status == 0


def test_each_bad_setting_is_named_and_the_rest_still_runs(installation):
    foreign = "neon" if "neon" not in _core.kernels() else "avx2"
    bad = {"TIMEOUT": "soon", "TRANSPORT": "ucx", "KERNEL": foreign, "INTERFACE": "absent0"}
    bad |= {"TUNING": "absent.json", "BACKEND": "mpi"}
    env = {f"COMMLIB_{name}": value for name, value in bad.items()}
    report = installation.diagnose(self_test=True, **env, COMMLIB_HOSTID="a", COMMLIB_CUDA="ON")
    found = {each["data"]["variable"]: each for each in report.all("core.setting")}
    statuses = {variable: each["status"] for variable, each in found.items()}
    assert statuses == dict.fromkeys(env, "error") | {"COMMLIB_HOSTID": "warning"}
    assert found["COMMLIB_TRANSPORT"]["fix"].endswith("auto, shm, tcp")
    assert "'absent.json' cannot be read" in found["COMMLIB_TUNING"]["fix"]
    assert found["COMMLIB_BACKEND"]["fix"].endswith("mpi4py is not installed")
    assert found["COMMLIB_HOSTID"]["fix"] == "rename it to COMMLIB_HOST_ID"
    assert set(report.errors) == {"core.setting"}


def test_an_interface_may_be_a_list_of_patterns_and_subnets(installation):
    installation.diagnose(COMMLIB_INTERFACE="absent*,127.0.0.0/8").expect("core.setting", "ok")


def test_the_secret_is_never_printed(installation):
    installation.add_torch("import os; raise ImportError(os.environ.get('COMMLIB_SECRET', 'none'))")
    report = installation.diagnose(COMMLIB_SECRET=SECRET, COMMLIB_SECRETS=SECRET)
    report.expect("frameworks.torch", "error", "ImportError: none")
    assert len(report.all("core.setting")) == 2
    assert SECRET not in report.text


def test_text_from_outside_stays_text(installation):
    value = "[bold]\x1b]0;x\a\n\x9b\u202eé\udcff"
    process = installation.start(COMMLIB_TIMEOUT=value, PYTHONIOENCODING="ascii").finish(1)
    assert r"  error    COMMLIB_TIMEOUT=[bold]\x1b]0;x\x07\n\x9b\u202eé\udcff is not" in process.out
    assert re.fullmatch(r"1 error, \d warnings?", process.out.splitlines()[-1])


def test_a_folder_with_a_frameworks_name_is_no_framework(tmp_path, monkeypatch):
    (tmp_path / "leftover").mkdir()
    (tmp_path / "whole.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [name for name in ("leftover", "whole", "absent") if is_installed(name)] == ["whole"]


@pytest.mark.parametrize(
    "flags", [("--frameworks", "caffe"), ("--timeout", "0"), ("--timeout", "nan")]
)
def test_a_bad_option(installation, flags):
    assert f"argument {flags[0]}: must be" in installation.start(*flags).finish(2).err


def test_a_host_that_lets_no_probe_start(installation):
    process = installation.start(prefix=["sh", "-c", 'ulimit -n 8 && exec "$@"', "sh"]).finish(1)
    assert process.err.startswith("commlib: cannot run the checks: [Errno 24]")


def test_what_python_prints_as_it_starts_does_not_disturb_the_probes(installation):
    installation.add_torch()
    noise = "import sys; sys.orig_argv[1] == '-c' and print('welcome', flush=True)"
    (installation.folder / "modules/sitecustomize.py").write_text(noise)
    assert installation.diagnose().errors == []


def test_closed_standard_streams(installation):
    assert installation.diagnose(prefix=["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]).errors == []


def test_help_loads_none_of_it():
    command = [sys.executable, "-X", "importtime", *COMMLIB[1:], "doctor", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert re.findall(r"commlib\.doctor\S*", done.stderr) == ["commlib.doctor"]
