"""`commlib bench`, with real processes."""

import importlib.util
import itertools
import json
import os
import re
import subprocess
import sys

import pytest
from harness import require
from mpi_job import mpi_prefix

from commlib.bench.worker.collectives.benchmarks import BENCHMARKS
from commlib.cli import main

PACE = ["--sizes", "8,256KiB", "--rounds", "1", "--seconds", "0.002", "--timeout", "120"]
QUICK = [*PACE, "--buffers", "reused"]

# Python imports this at start-up. It spoils the last rank's sums of more than two elements.
SABOTAGE = """
import time
import commlib

class Faulty:
    def __init__(self, init=commlib.init):
        self.comm = init()

    def __getattr__(self, name):
        return getattr(self.comm, name)

    def allreduce(self, x, out):
        self.comm.allreduce(x, out=out)
        if self.rank == self.size - 1 and x.size > 2:
            {fault}

commlib.init = Faulty
"""


def bench(*args, **env):
    command = [sys.executable, "-m", "commlib", "bench", "allreduce", *QUICK, *args]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=400
    )


def figures(*args):
    done = bench("--json", "-", *args)
    assert done.returncode == 0, done.stdout + done.stderr
    document = json.loads(done.stdout)
    assert document["notes"] == []
    for candidate in document["contenders"]:
        assert all(s["seconds"] > 0 and s["wrong"] == 0 for s in candidate["sizes"])
    return {candidate["name"]: candidate for candidate in document["contenders"]}


def sabotaged(folder, fault, *args):
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(fault=fault))
    return bench(*args, PYTHONPATH=str(folder))


def times(output, size):
    """Return the time of each of commlib's two candidates."""
    found = re.findall(rf"^ *(commlib|comm\.empty) +{size} +(\S+)", output, re.MULTILINE)
    assert [name for name, _ in found] == ["commlib", "comm.empty"]
    return [time for _, time in found]


def headers(output):
    """Return the first word of each table's header."""
    lines = output.splitlines()
    return [above.split()[0] for above, line in itertools.pairwise(lines) if "───" in line]


def peer_option(name):
    if name == "gloo":
        if importlib.util.find_spec("torch") is None:
            pytest.skip("Gloo comes with PyTorch")
        return "--peer=gloo"
    if name == "intelmpi" and "TEST_INTELMPI" not in os.environ:
        pytest.skip("TEST_INTELMPI names no environment with Intel MPI")
    return f"--peer={name}={mpi_prefix(name)}"


def test_the_table_shows_the_figures_of_the_json_file(tmp_path):
    path = tmp_path / "a $name.json"
    done = bench("--rounds", "2", "--json", str(path))
    assert done.returncode == 0, done.stderr
    large = [candidate["sizes"][1] for candidate in json.loads(path.read_text())["contenders"]]
    assert [len(size["rounds"]["default"]) for size in large] == [2, 2]
    shown = [float(cell.replace(",", "")) for cell in times(done.stdout, "256 KiB")]
    assert shown == pytest.approx([size["seconds"] * 1e6 for size in large], rel=0.01)


def test_with_no_peer_each_benchmark_has_one_table(capsys):
    assert main(["bench", *BENCHMARKS, *QUICK, "--sizes=1KiB", "--iterations=2"]) == 0
    found = headers(capsys.readouterr().out)
    found.remove("rank")  # `hello` also lists the ranks.
    assert found == ["library"] * len(BENCHMARKS)


def test_a_peer_adds_a_table_that_compares():
    assert headers(bench(peer_option("mpich")).stdout) == ["library", "size"]


@pytest.mark.parametrize(
    "args", ["-n 1", "-n 3 --dtype bfloat16", "--dtype int64 --transport tcp", "--dtype float16"]
)
def test_options(args):
    if "bfloat16" in args:
        pytest.importorskip("ml_dtypes", reason="NumPy has no bfloat16 of its own")
    assert list(figures(*args.split())) == ["commlib", "comm.empty"]


@pytest.mark.parametrize(
    ("key", "name"),
    [("openmpi", "Open MPI"), ("mpich", "MPICH"), ("intelmpi", "Intel MPI"), ("gloo", "Gloo")],
)
def test_peer(key, name):
    found = figures(peer_option(key))
    assert found[name]["version"].startswith(name)
    for ours, theirs in zip(found["commlib"]["sizes"], found[name]["sizes"], strict=True):
        assert len(theirs["rounds"]) > 1
        assert ours["speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])


def test_by_default_buffers_are_reused_and_rewritten(capsys):
    assert main(["bench", "allgather", *PACE]) == 0
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("allgather")]
    assert [line.partition(":")[0] for line in titles] == [
        "allgather",
        "allgather, rewritten buffers",
    ]


def test_every_benchmark_is_right_on_every_kind_of_buffer(capsys):
    tensors = ["tensors"] if importlib.util.find_spec("torch") else []
    options = ["-n3", "--sizes=48KiB", "--iterations=2", "--buffers=reused,rewritten,fresh"]
    options += ["--tensors"] if tensors else []
    assert main(["bench", "p2p", "collectives", *PACE, *options, "--json=-"]) == 0
    for document in json.loads(capsys.readouterr().out)["benchmarks"]:
        names = {
            way: [each["name"] for each in found] for way, found in document["buffers"].items()
        }
        if document["collective"] == "barrier":
            assert names == {"reused": ["commlib"]}
            continue
        kept = ["commlib", "comm.empty", *tensors]
        assert names == {"reused": kept, "rewritten": kept, "fresh": ["commlib", *tensors]}


def test_under_a_launcher_rank_0_reports_and_peers_run_in_the_same_processes():
    launcher = [sys.executable, "-m", "commlib", "run", "-n", "2", "--no-tag"]
    flags = ["--json=-", peer_option("gloo"), "--peer=mpich=/elsewhere/python"]
    command = [*launcher, *launcher[:3], "bench", "allreduce", *QUICK, *flags]
    # Neither a second rank's report nor the lines that Gloo prints may be in it.
    document = json.loads(subprocess.check_output(command, timeout=400))
    assert [each["name"] for each in document["contenders"]] == ["commlib", "comm.empty", "Gloo"]
    assert all(size["seconds"] for each in document["contenders"] for size in each["sizes"])
    assert document["notes"] == [
        "MPICH is missing: under a launcher, a peer must be in commlib's own environment"
    ]


def test_one_mpi_is_not_taken_for_the_other():
    done = bench(peer_option("mpich").replace("=mpich=", "=openmpi="))
    assert "Open MPI is missing" in done.stdout
    assert "has MPICH" in done.stdout


def test_a_missing_peer_is_named_and_the_rest_runs(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch today')")
    done = bench("--peer", "gloo", "--peer", f"mpich={tmp_path}", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0
    assert f"Gloo is missing: {sys.executable}: ImportError: no torch today (--peer" in done.stdout
    assert f"MPICH is missing: {tmp_path}/bin/python: No such file" in done.stdout
    assert headers(done.stdout) == ["library"]
    assert "-" not in times(done.stdout, "8 B")


def test_one_wrong_element_on_one_rank_fails_the_run(tmp_path):
    done = sabotaged(tmp_path, "out[-1] += 1")
    assert done.returncode == 1
    assert times(done.stdout, "256 KiB") == ["WRONG", "WRONG"]
    assert "WRONG" not in times(done.stdout, "8 B")


def test_a_hang_ends_and_keeps_the_finished_sizes(tmp_path):
    done = sabotaged(tmp_path, "time.sleep(1000)", "--timeout", "8")
    assert done.returncode == 1
    assert "commlib failed from 256 KiB up: no result in 8 s" in done.stdout
    assert times(done.stdout, "256 KiB") == ["-", "-"]
    assert "-" not in times(done.stdout, "8 B")


def test_a_rank_s_exception_is_shown(tmp_path):
    done = sabotaged(tmp_path, "raise OverflowError('too big')")
    assert done.returncode == 1
    assert "commlib failed from 256 KiB up: OverflowError: too big" in done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-n 0", "ranks must be at least 1"),
        ("--rounds -1", "rounds must be at least 1"),
        ("--seconds nan", "seconds must be positive and finite"),
        ("--seconds 20", "must be less than timeout"),
        ("--sizes 8,lots", "'lots' is not a size"),
        ("--sizes 6", "not a whole number of float32"),
        ("--peer rccl", "choose from openmpi, mpich, intelmpi, gloo"),
        ("--buffers reused,stale", "unknown buffers 'stale': choose from reused, rewritten, fresh"),
        ("--buffers fresh --device cuda", "need --device cpu"),
        ("--tensors --device cuda", "--tensors needs --device cpu"),
        ("--peer gloo --peer gloo", "given twice"),
        ("--sizes 64:8", "is not a range"),
        ("--iterations 0", "iterations must be at least 1"),
        ("--plot figures.txt", "--plot"),
        ("--json - --csv -", "a place of their own"),
        ("-H localhost:1 -n 2", "too few for 2 ranks"),
        ("scan", "unknown benchmark 'scan'"),
        ("--json /", "Is a directory"),
    ],
)
def test_bad_arguments(args, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "allreduce", *args.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("allowed", "lane"), [("posix", "posix/memory"), ("tcp", "tcp/lo")])
@pytest.mark.thorough
def test_over_ucx_each_side_reports_the_transports_that_it_used(allowed, lane):
    require("ucx")
    found = figures("--transport", "ucx", "--ucx-tls", allowed, peer_option("openmpi"))
    assert list(found) == ["commlib", "Open MPI"]
    for candidate in found.values():
        version, *lanes = candidate["ucx"]
        assert version.startswith("UCX 1.")
        assert lanes == [lane]


def test_ucx_transports_are_refused_without_ucx():
    done = bench("--transport", "tcp", "--ucx-tls", "sm")
    assert done.returncode == 2
    assert "--transport ucx" in done.stderr


def test_reduce_scatter_may_be_spelt_as_the_call_is(capsys):
    main(["bench", "reduce_scatter", "reduce_scatter", *QUICK, "--json=-"])
    assert json.loads(capsys.readouterr().out)["collective"] == "reducescatter"
