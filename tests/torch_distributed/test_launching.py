"""Whole programs, under the launchers that users have."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest
from spawning import COMMLIB, python

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"

# Several processes import PyTorch at once, which takes long on a busy machine.
SECONDS = 170


def output_of(process):
    assert process.wait(SECONDS) == 0, process.err
    return process.out


def figures(name, output):
    return [float(number) for number in re.findall(rf"{name} ([\d.]+)", output)]


def needs(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"the example needs {package}")


def test_torchrun_serves_init_and_the_back_end_again_and_again(spawn):
    script = """
        import commlib, commlib.torch_distributed, torch, torch.distributed as dist

        def listening():
            sockets = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
            rows = (r.split() for t in tables if t.exists() for r in t.read_text().splitlines())
            ours = (r for r in rows if any(s.endswith(f"[{r[9]}]") for s in sockets))
            return {row[1].partition(":")[0] for row in ours if row[3] == "0A"}

        for late in (0, 1, 0):  # The one that comes first finds the keys of the time before.
            time.sleep(0.2 * (rank == late))
            with commlib.init(transport="tcp") as comm:
                assert comm.allgather_object(rank) == [0, 1]
                assert listening() == {"0100007F"}
            time.sleep(0.2 * (rank == late))
            dist.init_process_group("commlib")
            dist.all_reduce(x := torch.tensor(rank + 1))
            assert x == 3
            dist.destroy_process_group()
        print("done")
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    where = ["--master-addr=127.0.0.1", f"--master-port={spawn.port}"]
    process = spawn.start([*torchrun, *where, *python(script)])
    try:
        assert output_of(process).count("done") == 2
    finally:
        process.terminate()  # Were it killed, its ranks would stay.


def test_the_ddp_example_trains_the_model_of_one_process(spawn, capsys):
    needs("sklearn")
    example = str(EXAMPLES / "ddp_digits.py")
    process = spawn.start([*COMMLIB, "run", "-n", "2", sys.executable, example])
    train = runpy.run_path(example)["train"]
    dist = torch.distributed
    dist.init_process_group("commlib", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train("cpu")
    finally:
        dist.destroy_process_group()
    alone, together = capsys.readouterr().out, output_of(process)
    assert figures("loss", together) == pytest.approx(figures("loss", alone), rel=0.02)
    assert figures("accuracy", together)[0] > 92


def test_the_lightning_example_learns(spawn):
    needs("sklearn", "lightning")
    example = str(EXAMPLES / "lightning_digits.py")
    output = output_of(spawn.start([*COMMLIB, "run", "-n", "2", sys.executable, example]))
    assert figures("accuracy", output)[0] > 92
    assert "2 ranks over commlib" in output


def test_pytorch_finds_the_back_end_with_no_import(spawn):
    script = """
import torch.distributed as dist
dist.init_process_group("commlib", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())
"""
    assert output_of(spawn.start([sys.executable, "-c", script])) == "commlib\n"


def test_an_old_pytorch_is_refused_by_name(spawn):
    (spawn.folder / "torch.py").write_text("__version__ = '2.6.0'")
    process = spawn.start(python("import commlib.torch_distributed")).finish(1)
    assert re.match(r"ImportError: .*torch 2\.7 or later.*install pytorch", process.last_error_line)
