"""`commlib bench train`, with real processes."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from commlib.bench.workloads.training import candidates
from commlib.cli import main

QUICK = ["--layers", "1", "--rounds", "2", "--steps", "1", "--soak", "20"]

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

# Python imports this at start-up. In a worker, the optimizer then sums its gradients, and leaks in
# each step.
SABOTAGE = """
import sys

if sys.orig_argv[1].endswith("start_worker.py"):
    import commlib.torch as hvd

    def faulty(optimizer, named_parameters, wrap=hvd.DistributedOptimizer, leaked=[]):
        optimizer = wrap(optimizer, op=hvd.Sum)
        last = optimizer.param_groups[0]["params"][-1]
        last.register_hook(lambda _: leaked.append(b"x" * (1 << 18)))
        return optimizer

    hvd.DistributedOptimizer = faulty
"""


def bench(*args):
    return main(["bench", "train", *QUICK, *args])


def assert_all_measured(document, names):
    timed = [series for series in document["series"] if series["name"] != "no communication"]
    assert {series["name"] for series in timed} == {
        "DDP on commlib",
        "DistributedOptimizer",
        *names,
    }
    for series in timed:
        assert len(series["step_rounds"]) == 2
        assert series["weight_error"] < 0.01
        assert series["extra_bytes"] is not None


@needs_torch
@pytest.mark.thorough
def test_all_candidates_reach_the_same_weights(tmp_path, monkeypatch, capsys):
    # Each setting is a launch, which takes seconds.
    monkeypatch.setattr(candidates, "_ddp", lambda *args, all=candidates._ddp: all(*args)[:1])
    horovod = os.environ.get("TEST_HOROVOD")
    path = tmp_path / "figures.json"
    status = bench("--json", str(path), "--peer", f"horovod={horovod or tmp_path}")
    document = json.loads(path.read_text())
    missing = f"Horovod is missing: {tmp_path}/bin/python: No such file or directory"
    assert document["notes"] == ([] if horovod else [missing])
    assert (missing in capsys.readouterr().out) == (not horovod)
    assert status == 0
    assert document["model"] == {"tensors": 12, "bytes": 4 * 789_760}
    assert_all_measured(document, ["DDP on Gloo", "Horovod"] if horovod else ["DDP on Gloo"])


@needs_torch
@pytest.mark.thorough
def test_wrong_weights_a_leak_and_a_broken_peer_are_found(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ours = candidates.commlib_candidates
    monkeypatch.setattr(candidates, "commlib_candidates", lambda plan: ours(plan)[1:])
    assert bench("--json=-", "--peer=gloo=false", "--peer=horovod=false") == 1
    document = json.loads(capsys.readouterr().out)
    missing, _, wrong = document["notes"]
    assert missing.startswith("DDP on Gloo is missing: false: exit status 1")
    assert wrong.startswith("DistributedOptimizer missed the weights of one process")
    _, series = document["series"]
    assert series["wrong"]
    assert series["soak_bytes"][-1] - series["soak_bytes"][0] == pytest.approx(20 << 18, rel=0.1)


@needs_torch
def test_memory_is_measured_where_the_kernel_has_no_rollup(monkeypatch):
    from commlib.bench.worker.training import memory

    monkeypatch.setattr(memory, "Path", lambda name: Path(name.replace("rollup", "missing")))
    before = memory.host_bytes()
    held = b"1" * (64 << 20)
    assert memory.host_bytes() - before == pytest.approx(len(held), rel=0.1)


@needs_torch
def test_cuda_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert bench("--device=cuda", "-n", "1", "--peer=nccl=false", "--peer=horovod=false") == 1
    assert "--device cuda needs a GPU for each rank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-n 0", "ranks must be at least 1"),
        ("--batch 0", "batch must be at least 1"),
        ("--timeout nan", "timeout must be positive and finite"),
        ("--peer nccl", "choose from gloo, horovod"),
        ("--device cuda --peer gloo", "choose from nccl, horovod"),
        ("--plot figure.svg", "--plot needs -H"),
        ("-H localhost:2", "--soak does not go with -H"),
        pytest.param("--json /", "Is a directory", marks=needs_torch),
    ],
)
def test_bad_arguments(args, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench(*args.split())
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_between_hosts_all_end_with_one_model_and_are_plotted(spawn):
    for needed in "sklearn", "matplotlib":
        pytest.importorskip(needed)
    flags = "-H localhost:2 --layers 1 --rounds 1 --seeds 1 --epochs 2 --only onebit --only fp16"
    command = [sys.executable, "-m", "commlib", "bench", "train", *flags.split()]
    spawn.start([*command, "--json", "out.json", "--plot", "out.svg"]).finish()
    document = json.loads((spawn.folder / "out.json").read_text())
    names = {each["name"] for each in document["series"]}
    assert names == {"uncompressed", "fp16", "onebit()", "DDP, fp16 hook"}
    assert document["passed"]
    best = max(each["digits"][0]["accuracies"][-1] for each in document["series"] if each["digits"])
    assert best > 0.8
    assert all(name in (spawn.folder / "out.svg").read_text() for name in names)
