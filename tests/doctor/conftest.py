"""The real command, in an installation whose driver, libraries and plugins are fakes."""

import functools
import json
import os
import shutil
import subprocess
from ctypes.util import find_library
from pathlib import Path

import pytest
from spawning import COMMLIB, Spawner

from commlib.doctor.host import read_host
from commlib.doctor.probes.libraries import loaded

_HERE = Path(__file__).parent
_SOURCES = _HERE / "fakes"


class Fakes:
    """Each method compiles a library once, and returns its file."""

    def __init__(self, folders):
        self._folders = folders
        self._compile = functools.cache(self._compile)

    def driver(self):
        return self._compile("driver.c", "libcuda.so.1")

    def cudart(self, version=12090):
        return self._versioned("libcudart.so.12", "cudaRuntimeGetVersion", version)

    def nccl(self, version=22703):
        return self._versioned("libnccl.so.2", "ncclGetVersion", version)

    def plugin(self, name):
        flags = [f"-I{_HERE.parents[1] / 'core/include'}"]
        if name == "cuda":
            # Any RUNPATH turns off the RPATH of conda's Python, which may hold the real libraries.
            flags += ["-DCUDA", self.cudart(), self.nccl(), "-Wl,--enable-new-dtags,-rpath,$ORIGIN"]
        return self._compile("plugin.c", f"libcommlib-{name}.so", *flags)

    def _versioned(self, name, function, version):
        return self._compile("version.c", name, f"-DFUNCTION={function}", f"-DVERSION={version}")

    def _compile(self, source, name, *flags):
        compiler = os.environ.get("CC", "cc").split()
        if not shutil.which(compiler[0]):
            pytest.skip("there is no C compiler for the fake libraries")
        library = self._folders.mktemp("library") / name
        command = [*compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", _SOURCES / source, *flags]
        subprocess.run([*command, "-o", library], check=True, timeout=60)
        return library


class Report:
    def __init__(self, process):
        self.status = process.wait(300)
        assert process.err == ""
        self.text = process.out
        self.json = json.loads(self.text)
        self.findings = self.json["findings"]
        assert self.status == (0 if self.json["ok"] else 1)
        assert all(each["fix"] for each in self.findings if each["status"] in ("warning", "error"))

    def all(self, check):
        return [each for each in self.findings if each["check"] == check]

    def expect(self, check, status, *words, fix=""):
        """Return the one finding of `check`, which has these words in its summary and its fix."""
        [finding] = self.all(check)
        assert finding["status"] == status, finding
        assert all(word in finding["summary"] for word in words), finding
        assert fix in (finding["fix"] or ""), finding
        return finding

    @property
    def errors(self):
        return [each["check"] for each in self.findings if each["status"] == "error"]


class Installation:
    """It starts with a core and nothing else."""

    def __init__(self, spawner, fakes, bytecode):
        self.spawner = spawner
        self.folder = spawner.folder
        self.search_path = []
        self._fakes = fakes
        # Plugins are sought beside the core, so a copy of it has only those that we give it.
        self.core = self.folder / "core"
        self.core.mkdir()
        self._env = {"LD_PRELOAD": shutil.copy(loaded("libcommlib")[0], self.core)}
        # Each run starts five Pythons or more, which must not all compile the same sources.
        self._env |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}

    def add_driver(self, gpus="80"):
        self.search_path.append(self._fakes.driver().parent)
        self._env["GPUS"] = gpus
        return self

    def add_plugin(self, name):
        shutil.copy(self._fakes.plugin(name), self.core)
        if name == "cuda":
            self.search_path += [self._fakes.cudart().parent, self._fakes.nccl().parent]
        return self

    def add_torch(self, source=None):
        modules = self.folder / "modules"
        modules.mkdir()
        (modules / "torch.py").write_text(source or (_SOURCES / "torch.py").read_text())
        self._env["PYTHONPATH"] = modules
        return self

    def start(self, *flags, self_test=False, prefix=(), **env):
        frameworks = "torch" if "PYTHONPATH" in self._env else "none"
        command = [*prefix, *COMMLIB, "doctor", "--frameworks", frameworks, *flags]
        env = self._env | {"LD_LIBRARY_PATH": ":".join(map(str, self.search_path))} | env
        return self.spawner.start(command + ["--no-self-test"] * (not self_test), env)

    def diagnose(self, *flags, **options):
        return Report(self.start("--json", *flags, **options))


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    return Fakes(tmp_path_factory)


@pytest.fixture
def installation(tmp_path, tmp_path_factory, fakes):
    with Spawner(tmp_path) as spawner:
        yield Installation(spawner, fakes, tmp_path_factory.getbasetemp() / "bytecode")


@pytest.fixture
def diagnose_for_real(tmp_path):
    """Runs the doctor with what this environment really has."""
    with Spawner(tmp_path) as spawner:
        yield lambda *flags, **env: Report(
            spawner.start([*COMMLIB, "doctor", "--json", *flags], env)
        )


@pytest.fixture
def no_gpu():
    if find_library("cuda") or Path("/sys/module/nvidia").exists():
        pytest.skip("this host has an NVIDIA driver, which cannot be hidden")


@pytest.fixture
def host_with(tmp_path_factory):
    """Reads a host whose /sys and /proc hold only the given files."""

    def read(files):
        root = tmp_path_factory.mktemp("root")
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
        return read_host(root)

    return read
