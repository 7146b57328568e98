"""`python -m commlib.torch_distributed`, and what `import torch` loads of commlib."""

import re
import sys
import textwrap

import pytest
from harness import DEADLINE
from pages import PAGES
from torch_scripts import REPLACING, assert_on_commlib, launcher, program, run

import _commlib_torch

torch = pytest.importorskip("torch")
dist = torch.distributed

MIXED = "cpu:gloo,cuda:nccl"
thorough = pytest.mark.thorough
without_a_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the host has a GPU")


def outcome(spawn, *words, **variables):
    process = spawn.start([sys.executable, *words], variables)
    return process.wait(DEADLINE), process.out, process.err


# ---- The program starts as it does under `python` ----

DESCRIBE_AND_FAIL = """
import os, pickle, sys
class Point: pass
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.flags, sys.warnoptions, sys.stdout.write_through, pickle.dumps(Point()))
print("torch" in sys.modules, "commlib" in sys.modules, os.sched_getaffinity(0))
raise KeyError("the program's own")
"""


@pytest.mark.parametrize(
    ("options", "command", "target"),
    [
        (["-u", "-Wonce"], ["-u", "-Wonce", *REPLACING], ["tools/fail.py"]),
        (["-B"], ["-Bmcommlib.torch_distributed", "--nccl"], ["-m", "tools.fail"]),
    ],
    ids=["script", "module"],
)
def test_the_program_cannot_tell_the_command_from_python(spawn, options, command, target):
    (spawn.folder / "tools").mkdir()
    (spawn.folder / "tools" / "fail.py").write_text(DESCRIBE_AND_FAIL)
    words = [*target, "--nccl", "-h", "-m", "two words", ""]
    expected = outcome(spawn, *options, *words, OMP_PROC_BIND="true")
    assert expected[2].endswith("""KeyError: "the program's own"\n""")
    assert outcome(spawn, *command, *words, OMP_PROC_BIND="true") == expected


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 2, "name a script or a module"),
        (["--nccl"], 2, "name a script or a module"),
        (["--ncl", "train.py"], 2, "unknown option --ncl"),
        (["--help"], 0, "--nccl  "),
    ],
)
def test_usage(monkeypatch, capsys, arguments, status, text):
    from commlib.torch_distributed.__main__ import main

    monkeypatch.setattr(sys, "argv", ["", *arguments])
    assert main() == status
    output = "".join(capsys.readouterr())
    assert text in output
    assert "usage: python -m commlib.torch_distributed" in output


@pytest.mark.parametrize(
    ("autoload", "package", "cause"),
    [
        ("0", "other", "TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading commlib"),
        ("1", "commlib", "PyTorch cannot find commlib's entry point"),
        ("1", "torch", "needs torch 2.7 or later, but found 2.4.1+cpu"),
    ],
)
def test_it_refuses_to_start_a_program_that_would_stay_on_gloo(spawn, autoload, package, cause):
    # An old installation with no entry points, which hides the real one.
    (metadata := spawn.folder / f"{package}-2.4.1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 2.4.1+cpu\n")
    words = [*REPLACING, "-c", "print('started')"]
    status, out, err = outcome(spawn, *words, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert (status, out) == (2, "")
    assert cause in err


# ---- Which groups get commlib ----


@without_a_gpu
@pytest.mark.parametrize("start", ["commlib run", pytest.param("torchrun", marks=thorough)])
def test_every_way_of_asking_for_gloo(spawn, start):
    command = [*launcher(start), *REPLACING]
    records = run(spawn, command, program("requests_for_gloo"), spawn.folder / "store")
    backends = {
        **dict.fromkeys(["gloo", "new_group", "new_group gloo", "new_group GLOO"], "gloo"),
        "new_group cpu:gloo": "cpu:gloo",
        f"new_group {MIXED}": MIXED,
        "mesh": "gloo",
        "init None": "undefined",
        "init gloo": "gloo",
        "init cpu:gloo": "cpu:gloo",
        f"init {MIXED}": MIXED,
        "mesh with no group": "undefined",
    }
    for length, (way, backend) in enumerate(backends.items(), 100):
        assert_on_commlib(records, f"allreduce(sum) float32[{length}]")
        for record in records:
            assert record["groups"][way] == {"backend": backend, "sum": [3] * length}


@pytest.mark.parametrize(
    "method", ["spawn", *(pytest.param(each, marks=thorough) for each in ("fork", "forkserver"))]
)
def test_ranks_that_the_script_starts(spawn, method):
    command = [*launcher("python"), *REPLACING]
    records = run(spawn, command, program("own_ranks"), spawn.folder / "store", method)
    assert_on_commlib(records, "allgather")
    assert [record["senders"] for record in records] == [[0, 1], [0, 1]]


def test_the_option_for_nccl(spawn):
    script = """if True:
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
            print(dist.get_backend(group), group.name())
        dist.destroy_process_group()
    """
    status, out, err = outcome(spawn, *REPLACING, "--nccl", "-c", script)
    assert (status, out) == (0, "nccl commlib\ngloo commlib\n"), err


@pytest.fixture
def with_a_gpu(monkeypatch):
    """`with_a_gpu(backend, replaced)` gives each device's back end on a host that has a GPU."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def backends(backend, replaced):
        with monkeypatch.context() as patch:
            for method in ("__init__", "get_device_backend_map"):  # so that they are put back
                patch.setattr(dist.BackendConfig, method, getattr(dist.BackendConfig, method))
            patch.setenv("COMMLIB_TORCH_REPLACE", replaced)
            _commlib_torch.install()
            return dist.BackendConfig(backend).get_device_backend_map()

    return backends


def test_other_back_ends_are_left_alone(with_a_gpu):
    assert with_a_gpu("nccl", "gloo") == {"cuda": "nccl"}
    assert with_a_gpu("cpu:mpi", "gloo,nccl") == {"cpu": "mpi"}


def test_a_group_gets_commlib_for_all_devices_or_is_refused(with_a_gpu):
    assert with_a_gpu(MIXED, "gloo,nccl") == {"cpu": "commlib", "cuda": "commlib"}
    with pytest.raises(ValueError, match=f"a part of the back end '{MIXED}'.*Pass --nccl"):
        with_a_gpu(MIXED, "gloo")
    with pytest.raises(ValueError, match=r"'cpu:gloo,xpu:xccl'.*\. Make a group for each"):
        with_a_gpu("cpu:gloo,xpu:xccl", "gloo,nccl")


# ---- Programs that run without the command ----


@pytest.mark.parametrize("start", ["commlib run", "torchrun"])
def test_the_readmes_call_needs_no_import_of_commlib(spawn, start):
    call = re.search(r"init_process_group\(.*?\)", PAGES["README"].read_text())[0]
    script = f"""
        import evidence, torch
        torch.distributed.{call}
        torch.distributed.all_reduce(x := torch.tensor([torch.distributed.get_rank() + 1]))
        evidence.record(total=x.item())
        torch.distributed.destroy_process_group()
    """
    records = run(spawn, launcher(start), textwrap.dedent(script))
    assert_on_commlib(records, "allreduce(sum) int64[1]")
    assert [(record["backend"], record["total"]) for record in records] == [("commlib", 3)] * 2


def test_a_program_that_does_not_ask_for_commlib_is_left_alone(spawn):
    script = """if True:
        import sys, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name(), "_commlib_torch" in sys.modules, "commlib" in sys.modules)
        assert dist.is_backend_available("commlib")
        dist.destroy_process_group()
    """
    status, out, err = outcome(spawn, "-c", script, GLOO_SOCKET_IFNAME="lo")
    assert status == 0, err
    assert out.splitlines()[-1] == "gloo True False"
