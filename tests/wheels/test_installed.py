"""Jobs that run from an installed wheel."""

import os
import re
import textwrap

import pytest
from capture import Capture
from private_job import SCRIPT, check_capture
from spawning import PRELUDE

pytestmark = [pytest.mark.wheels, pytest.mark.timeout(1800)]

TWO_RANKS = ("commlib", "run", "-n", "2", "python")

# Python's OpenSSL comes first, as a global library, and has read its configuration by then.
BESIDE_PYTHONS_OPENSSL = """
import ctypes, hashlib, os, sys
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
import ssl
ssl.create_default_context()
os.environ["OPENSSL_CONF"] = "pipe"
import commlib
with commlib.init(transport="tcp") as comm:
    assert comm.allreduce(1) == 2
assert ssl.create_default_context().get_ciphers()
assert hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1)
"""


def accuracy(output):
    (found,) = re.findall(r"accuracy ([\d.]+)%", output)
    return float(found)


def finding(findings, check):
    (found,) = (each for each in findings if each["check"] == check)
    return found


# conda gives the oldest Python of each wheel, and the newest Python.
@pytest.fixture(scope="module", params=["venv", "python=3.11", "python=3.12", "python>=3.13"])
def user(request, new_environment):
    return new_environment(request.param)


def test_the_demo(user):
    assert accuracy(user.run(*TWO_RANKS, "examples/digits.py")) > 95
    # The benchmark checks its sums.
    table = user.run("commlib", "bench", "allreduce", "-n", "2", "--rounds=1", "--buffers=reused")
    assert "64 MiB" in table


def test_the_doctor_is_content(user):
    findings = user.doctor("--frameworks=none")
    assert finding(findings, "core.build")["data"]["folder"].startswith(str(user.prefix))
    assert finding(findings, "security.openssl")["summary"].startswith("OpenSSL 3.")
    for check in ("security.openssl", "self-test.shm", "self-test.tcp"):
        assert finding(findings, check)["status"] == "ok"


def test_the_modules_for_xla_load(user):
    user.run("python", "-c", "import commlib._xla_ffi, commlib._xla_mpi")


def test_its_openssl_reads_no_configuration_and_leaves_pythons_working(user):
    # Whoever opens this waits for ever.
    os.mkfifo(user.folder / "pipe")
    user.run(*TWO_RANKS, "-c", BESIDE_PYTHONS_OPENSSL, seconds=120)


def test_a_job_on_two_hosts_is_encrypted(user, new_cluster):
    cluster = new_cluster(2)
    command = [user.python, "-c", PRELUDE + textwrap.dedent(SCRIPT)]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "host0", "MASTER_PORT": "29400"}
    with Capture(cluster) as capture:
        ranks = [
            user.start(*host.command(*command, folder=user.folder), RANK=str(rank), **job)
            for rank, host in enumerate(cluster.hosts)
        ]
        for process in ranks:
            process.communicate(timeout=120)
            assert process.returncode == 0
    check_capture(capture, user.folder, 2)


def test_beside_pypis_pytorch(new_environment, wheel):
    user = new_environment("venv")
    # The release of pyproject.toml's group `gloo`, for the reason given there.
    user.install("torch==2.13.0", wheel("commlib_horovod-*"))
    assert accuracy(user.run(*TWO_RANKS, "examples/ddp_digits.py")) > 95
    torchrun = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    assert accuracy(user.run(*torchrun, "examples/ddp_digits.py")) > 95
    # This imports commlib first, and the two above PyTorch first.
    code = "import horovod.torch as hvd, torch; hvd.init(); "
    code += "assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2"
    user.run("horovodrun", "-np", "2", "python", "-c", code)
    assert finding(user.doctor("--frameworks=torch"), "frameworks.torch")["status"] == "ok"


def test_the_cuda_plugin_loads_the_libraries_of_nvidias_wheels(new_environment, wheel):
    user = new_environment("venv")
    user.install(wheel("commlib_cuda13-*"))
    findings = user.doctor("--frameworks=none")
    plugin = finding(findings, "cuda.plugin")
    assert plugin["summary"].startswith("the CUDA plugin loads")
    assert {"7.5", "8.0", "9.0", "10.0", "12.0"} <= set(plugin["data"]["architectures"])
    used = [each["data"]["in_use"] for each in findings if each["check"] == "cuda.library"]
    assert len(used) == 2
    assert all(path.startswith(str(user.prefix)) for path in used)
    assert accuracy(user.run(*TWO_RANKS, "examples/digits.py")) > 95
