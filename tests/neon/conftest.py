"""Cross-compiles the core for aarch64, and runs its ranks under qemu-user."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
OPS = ["sum", "mean", "min", "max", "prod", "band", "bor", "bxor"]


class Ranks:
    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process
        self.kernel = process.stdout.readline().decode().strip()

    def allreduce(self, inputs: list[np.ndarray], op: str) -> np.ndarray:
        """Return the result, of which every rank must have the same bits."""
        first = inputs[0]
        self._process.stdin.write(f"{first.dtype} {OPS.index(op)} {first.size}\n".encode())
        self._process.stdin.writelines(x.tobytes() for x in inputs)
        self._process.stdin.flush()
        outputs = {self._process.stdout.read(first.nbytes) for _ in inputs}
        assert {len(output) for output in outputs} == {first.nbytes}, "the ranks have ended"
        assert len(outputs) == 1, "the ranks have different results"
        return np.frombuffer(outputs.pop(), first.dtype)


def install_openssl(prefix: Path) -> Path:
    """Install conda-forge's build for aarch64, which the core links."""
    script = Path(__file__).parents[2] / "scripts" / "environment"
    found = subprocess.run([script, "tool"], capture_output=True, text=True, timeout=60)
    if not (tool := found.stdout.strip()):
        pytest.skip("it takes OpenSSL for aarch64 from conda-forge, and found no conda tool")
    channel = ["--override-channels", "-c", "conda-forge"]
    command = [tool, "create", "--yes", "--quiet", "--prefix", prefix, *channel, "openssl=3"]
    env = os.environ | {"CONDA_SUBDIR": "linux-aarch64", "CONDA_OVERRIDE_GLIBC": "2.28"}
    subprocess.run(command, env=env, check=True, timeout=600)
    return prefix


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """The command that runs the program."""
    for tool, package in {COMPILER: "g++-aarch64-linux-gnu", EMULATOR: "qemu-user"}.items():
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed: Debian has it in {package}")
    build = tmp_path_factory.mktemp("aarch64")
    # The environment's flags are for this machine's processor.
    env = {name: value for name, value in os.environ.items() if not name.endswith("FLAGS")}
    options = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={COMPILER}",
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DOPENSSL_ROOT={install_openssl(tmp_path_factory.mktemp('openssl') / 'env')}",
    ]
    for step in (
        ["-GNinja", "-S", Path(__file__).parent, "-B", build, *options],
        ["--build", build],
    ):
        subprocess.run(["cmake", *step], env=env, check=True, timeout=900)
    libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True, timeout=60)
    # The oldest kind of processor, so that an instruction from a later one is caught.
    system = Path(libc.strip()).resolve().parents[1]
    return [EMULATOR, "-cpu", "cortex-a53", "-L", system, build / "reduce"]


@pytest.fixture
def on_arm(emulated):
    """`on_arm(3, "neon")` starts three ranks. pytest's timeout ends a wait for them."""
    with contextlib.ExitStack() as stack:

        def start(size, kernel):
            command = [*emulated, "serve", "shm", str(size), kernel]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return Ranks(process)

        yield start
