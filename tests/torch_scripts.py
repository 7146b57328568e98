"""Runs the programs of torch_distributed/programs on two ranks, and reads what they record."""

import json
import shutil
import sys
from pathlib import Path

from harness import DEADLINE
from spawning import COMMLIB, free_port

PROGRAMS = Path(__file__).with_name("torch_distributed") / "programs"
#: These words come before a script, so that its requests for Gloo get commlib.
REPLACING = ["-m", "commlib.torch_distributed"]


def launcher(name):
    """Return the words that take the place of `python`."""
    port = str(free_port())
    torchrun = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    # Without --multi_gpu it would start one process. The programs ask for CPUs themselves.
    accelerate = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    return {
        "python": [sys.executable],
        "commlib run": [*COMMLIB, "run", "-n", "2", sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", *torchrun],
        "accelerate launch": [sys.executable, "-m", "accelerate.commands.launch", *accelerate],
    }[name]


def run(spawn, command, source, *arguments):
    """Run `source` as a script, and return what each of its two ranks passed to `record`."""
    shutil.copy(PROGRAMS / "evidence.py", spawn.folder)
    (spawn.folder / "train.py").write_text(source)
    variables = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    process = spawn.start([*command, "train.py", *map(str, arguments)], variables)
    try:
        assert process.wait(DEADLINE) == 0, process.err
    finally:
        process.terminate()  # Were a launcher killed, its ranks would stay.
    files = [spawn.folder / f"rank{rank}.json" for rank in range(2)]
    records = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return records


def program(name):
    return (PROGRAMS / f"{name}.py").read_text()


def assert_on_commlib(records, call):
    """Require that every group is commlib's, and that each flight record has such a call."""
    for record in records:
        assert record["libraries"] == ["commlib"]
        assert any(each.startswith(call) for each in record["commlib_calls"]), record
