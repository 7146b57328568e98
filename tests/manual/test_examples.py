"""The manual's Python examples, as they stand there."""

import contextlib
import gc
import importlib.util
import os
import sys

import pytest
from page_settings import SETTINGS, Elsewhere
from pages import PAGES, ROOT, blocks, execute
from spawning import python

ENTRIES = {(page, i): each for page, entries in SETTINGS.items() for i, each in enumerate(entries)}
CASES = [case for case, entry in ENTRIES.items() if not isinstance(entry, Elsewhere)]


def test_no_example_is_left_out():
    counts = {page: count for page in PAGES if (count := len(blocks(page)))}
    assert counts == {page: len(each) for page, each in SETTINGS.items()}
    for page, number in ENTRIES.keys() - CASES:
        assert f'blocks("{page}")' in (ROOT / "tests" / ENTRIES[page, number].test).read_text()


@pytest.mark.parametrize(("page", "number"), CASES)
def test_on_three_ranks(pool, tmp_path, page, number):
    if isinstance(setting := SETTINGS[page][number], str):
        compile(blocks(page)[number], page, "exec")
        pytest.skip(setting)
    if missing := [name for name in setting.needs if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing[0]}")
    # In a file, since TensorFlow reads the source of a function that it traces.
    file = tmp_path / "example.py"
    file.write_text("\n".join([setting.before, blocks(page)[number], setting.after]))

    @pool.on_ranks("shm", 3, connect=False)
    def _(rank):
        from commlib.training import basics

        with contextlib.chdir(tmp_path):
            names = execute(compile(file.read_text(), file, "exec"))
        if "comm" in names:
            names["comm"].close()
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        basics.shutdown()
        names.clear()  # A model in DDP keeps its store, and so the port.
        gc.collect()


def test_the_launchers_first_job(spawn):
    job = spawn.launch(blocks("launcher")[0], 3, "--no-tag").finish()
    assert job.lines == [f"rank {rank} of 3: the ranks add up to 3" for rank in range(3)]


def test_a_function_on_ranks(spawn):
    assert spawn.start(python(blocks("launcher")[1])).finish().out == "[30, 30, 30]\n"


def test_the_ranks_of_mpi(spawn):
    from mpi_job import LOOPBACK_ONLY, find_mpi

    mpiexec, packages = find_mpi("mpich")
    code = f"import commlib\nsys.path.append({str(packages)!r})\n{blocks('launcher')[2]}"
    command = [*mpiexec, "-n", "2", *python(code + "os.write(1, b'%d' % comm.size)")]
    assert spawn.start(command, LOOPBACK_ONLY).finish().out == "22"


def test_an_elastic_job_goes_on_from_its_last_commit(spawn):
    pytest.importorskip("torch")
    code = "sys.argv.append('--fail')\n" + blocks("elastic")[0]
    lines = spawn.launch(code, 3, "--min-np", "2", "--no-tag").finish().lines
    before, after = "training from step 0 on 3 ranks", "training from step 50 on 2 ranks"
    assert lines == [before] * 3 + [after] * 2


def test_an_elastic_function(spawn):
    script = spawn.folder / "hosts.sh"
    script.write_text("#!/bin/sh\necho localhost:4\n")
    os.chmod(script, 0o755)
    code = "import commlib\ntrain = lambda: commlib.init().allreduce(1)\n"
    code += "print(" + blocks("elastic")[2] + ")"
    assert spawn.start(python(code)).finish().out == "[4, 4, 4, 4]\n"


def test_mxnet(spawn):
    pytest.importorskip("mxnet")
    before = "import mxnet as mx\nnet, batch_size = mx.gluon.nn.Dense(1, in_units=1), 1\n"
    before += "net.initialize(mx.init.Constant(1))\n"
    middle = "with mx.autograd.record():\n    y = net(mx.nd.array([[rank]]))\ny.backward()"
    code = before + blocks("horovod")[5].replace("...", middle)
    job = spawn.launch(code + "print(f'{net.weight.data().asnumpy().item():.2f}')", 2).finish()
    assert job.lines == ["[0] 0.95", "[1] 0.95"]
