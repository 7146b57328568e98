"""What is said of a jaxlib that commlib cannot use. Small libraries stand in for jaxlib's."""

import ctypes
import os
import shutil
import subprocess

import pytest

pytest.importorskip("jax")

from commlib.doctor.checks.frameworks import check_jax_distributed
from commlib.doctor.facts import JaxDistributedFacts
from commlib.jax.distributed import _compat, elf, shim


@pytest.fixture
def load(tmp_path):
    compiler = os.environ.get("CC", "cc").split()
    if not shutil.which(compiler[0]):
        pytest.skip("there is no C compiler")

    def compile_and_load(source, *flags):
        library = tmp_path / "libjax_common.so"
        command = [*compiler, "-shared", "-fPIC", "-fvisibility=hidden", *flags, "-o", library]
        subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True, timeout=60)
        ctypes.CDLL(str(library))
        return library

    return compile_and_load


def test_it_finds_unexported_variables(load):
    library = load("int MPI_A = 7; long MPI_B; const int MPI_C = 1; int other; void MPI_f() {}")
    found = elf.variables(library, "MPI")
    assert {name: each.size for name, each in found.items()} == {"MPI_A": 4, "MPI_B": 8}
    assert ctypes.c_int.from_address(found["MPI_A"].address).value == 7


def test_a_library_that_was_replaced_is_not_trusted(load):
    library = load("int MPI_A;")
    library.unlink()
    load("int MPI_A; char more[1 << 16] = {1};")
    with pytest.raises(RuntimeError, match="has changed since this process loaded it"):
        elf.variables(library, "MPI")


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("int other;", [], "was built without MPI collectives"),
        ("int MPI_SUCCESS;", ["-s"], "stripped of its symbol table"),
        ("int MPI_SUCCESS, MPI_COMM_WORLD;", [], "another interface.*no MPI_COMM_WORLD"),
    ],
)
def test_a_jaxlib_that_cannot_work(load, monkeypatch, source, flags, words):
    library = load(source, *flags)
    monkeypatch.setattr(_compat, "native_library", lambda: library)
    with pytest.raises(RuntimeError, match=f"{words}.*conda-forge or PyPI") as caught:
        shim.find()
    finding = check_jax_distributed(JaxDistributedFacts(str(caught.value)))
    assert (finding.status, finding.summary) == ("note", str(caught.value))


def test_an_old_jaxlib(monkeypatch):
    monkeypatch.setattr("jax._src.lib.version", (0, 6, 0))
    with pytest.raises(RuntimeError, match=r"too old. Install jaxlib 0\.6\.2"):
        shim.find()
