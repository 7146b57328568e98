"""The `bench` stage of `scripts/test-gpu`: beside NCCL on a GPU, and the same beside Gloo on a CPU.

A test fails for a wrong or a missing figure, but not for a slow one.
"""

import json
import os
from pathlib import Path

import gpus
import pytest

from benchmarks import goals
from commlib.bench.report import Table, format_number
from commlib.cli import main

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.thorough),
        # Both must fit in the stage, after its build.
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(200)]),
    ],
)

PEERS = {"cpu": "Gloo", "cuda": "NCCL"}


@pytest.fixture
def bench(device, tmp_path):
    """Runs a benchmark on two ranks, and returns its JSON, which stays in $OUT if that is set."""
    options = ["-n", "2", "--device", device]
    if device == "cuda":
        gpus.require_torch_gpu()
        options += ["--share-gpus"] * (torch.cuda.device_count() < 2)

    def run(name, *more):
        path = Path(os.environ.get("OUT") or tmp_path, f"bench-{name}.json")
        assert main(["bench", name, *options, *more, "--json", str(path)]) == 0
        return json.loads(path.read_text())

    return run


def test_host_time_of_each_call(bench, device):
    peer = PEERS[device]
    # On a shared GPU each call takes several time slices, which are milliseconds.
    pace = ["--sizes=1KiB", "--rounds=5", "--iterations=16", "--timeout=30", "--buffers=reused"]
    peers = ["--peer=torch:commlib", f"--peer={peer.lower()}"]
    document = bench("collectives", "--host-time", *pace, *peers)

    ours = ["commlib", "torch:commlib"]
    table = Table("host time, us", *ours, peer, *(f"{name}\nover {peer}" for name in ours))
    missing = []
    for each in document["benchmarks"]:
        found = {one["name"]: one["sizes"][0]["seconds"] for one in each["contenders"]}
        times = [found.get(name) for name in [*ours, peer]]
        ratios = [time / times[-1] if time and times[-1] else None for time in times[:-1]]
        cells = [format_number(time, 1e6) for time in times] + list(map(format_number, ratios))
        table.add_row(each["collective"], *cells)
        missing += [] if all(times) else [(each["collective"], each["notes"])]
    table.show()
    assert not missing


def test_a_training_step(bench, device):
    size = ["--layers=1", "--rounds=2"] if device == "cpu" else ["--rounds=7"]
    document = bench("train", *size, "--soak=50", "--timeout=60")
    timed = {each["name"] for each in document["series"] if each["step_rounds"]}
    assert timed >= {"DDP on commlib", "DistributedOptimizer", f"DDP on {PEERS[device]}"}
    found = list(goals.on_one_host(document))
    goals.show(found)
    assert all(goal.value for goal in found if "step over" in goal.what)
    assert not [note for note in document["notes"] if " failed: " in note]
