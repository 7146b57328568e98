"""`commlib bench patterns`: the halo exchanges and the master's loop."""

import json
import subprocess

import pytest
from mpi_job import mpi_prefix
from spawning import COMMLIB

from commlib.cli import main

PACE = ["--sizes=8,64KiB", "--rounds=1", "--seconds=0.002", "--timeout=120", "--json=-"]

# Python imports this at start-up. The messages arrive, but their data is lost.
SABOTAGE = """
import commlib

class Faulty:
    def __init__(self, init=commlib.init):
        self.comm = init()

    def __getattr__(self, name):
        return getattr(self.comm, name)

    def sendrecv(self, x, dst, out, src):
        self.comm.sendrecv(x, dst, None, src)

    def recv(self, out, *args, **kwargs):
        return self.comm.recv(None, *args, **kwargs)

    def send_object(self, task, *to):
        self.comm.send_object({"data": bytes(len(task["data"]))}, *to)

commlib.init = Faulty
"""


def test_every_pattern_is_right_in_every_setting_of_an_mpi(capsys):
    peer = f"--peer=mpich={mpi_prefix('mpich')}"
    assert main(["bench", "patterns", *PACE, "--buffers=reused,fresh", peer]) == 0
    found = {each["collective"]: each for each in json.loads(capsys.readouterr().out)["benchmarks"]}
    assert {name: list(each["buffers"]) for name, each in found.items()} == {
        "halo-rows": ["reused", "fresh"],
        "halo-columns": ["reused", "fresh"],
        "master-buffers": ["reused", "fresh"],
        "master-objects": ["reused"],
    }
    settings = {}
    for name, each in found.items():
        for libraries in each["buffers"].values():
            assert all(at["seconds"] and not at["wrong"] for c in libraries for at in c["sizes"])
        assert not [note for note in each["notes"] if "gross time" not in note]
        settings[name] = " ".join(each["contenders"][-1]["sizes"][0]["rounds"])
    assert [name for name in found if "packed" in settings[name]] == ["halo-columns"]
    assert [name for name in found if "no mprobe" in settings[name]] == ["master-objects"]


def test_every_pattern_notices_wrong_data(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [*COMMLIB, "bench", "patterns", *PACE, "--buffers=reused"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 1, done.stderr
    benchmarks = json.loads(done.stdout)["benchmarks"]
    assert len(benchmarks) == 4
    assert all(at["wrong"] for each in benchmarks for at in each["contenders"][0]["sizes"])


def test_the_patterns_need_the_cpu(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "halo-rows", "--device=cuda"])
    assert "need --device cpu" in capsys.readouterr().err
