"""Configures commlib on a machine that has only the stand-in libraries which a test installs."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_SETTINGS = re.compile(r"COMMLIB_.*|.*_ROOT|CUDA.*|NVCC_.*|CMAKE_ARGS")
_OPENSSL_3 = """# define OPENSSL_VERSION_MAJOR  3
# define OPENSSL_VERSION_MINOR  0
# define OPENSSL_VERSION_PATCH  7
"""
_NVCC = """#!/bin/sh
case $1 in
--version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
--list-gpu-code) echo sm_75 sm_80 sm_100 ;;
*) echo "{error}" >&2; exit 1 ;;
esac
"""


@dataclass
class CommandResult:
    succeeded: bool
    output: str  # on one line, since CMake wraps its errors

    def choice(self, plugin: str) -> str:
        assert self.succeeded, self.output
        return re.search(rf"{plugin} plugin: (.*?) (CUDA plugin:|-- )", self.output)[1]

    @property
    def error(self) -> str:
        assert not self.succeeded, self.output
        return self.output.partition("CMake Error")[2]


class Machine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.usr = folder / "root" / "usr"
        self.build = folder / "build"
        self.env = {key: text for key, text in os.environ.items() if not _SETTINGS.fullmatch(key)}
        # Hides the real headers, and the real nvcc behind one that is too old.
        self.options = {
            "CMAKE_FIND_ROOT_PATH": self.usr.parent,
            "CMAKE_FIND_ROOT_PATH_MODE_INCLUDE": "ONLY",
        }
        self.env["CUDA_HOME"] = str(self.toolkit(folder / "cuda", "11.8"))
        self.openssl(self.usr)

    def openssl(self, prefix: Path, version: str = _OPENSSL_3) -> Path:
        self._write(prefix / "include/openssl/ssl.h", "")
        self._write(prefix / "include/openssl/opensslv.h", version)
        self._library(prefix / "lib/libssl.so", "SSL_CTX_new_ex")
        self._library(prefix / "lib/libcrypto.so", "OSSL_LIB_CTX_new")
        return prefix

    def ucx(self, prefix: Path, minor: int = 18) -> Path:
        version = f"#define UCP_API_MAJOR    1\n#define UCP_API_MINOR    {minor}\n"
        self._write(prefix / "include/ucp/api/ucp.h", "")
        self._write(prefix / "include/ucp/api/ucp_version.h", version)
        self._library(prefix / "lib/libucp.so", "ucp_get_version", minor)
        self._library(prefix / "lib/libucs.so", "ucs_status_string")
        return prefix

    def rdma(self, prefix: Path) -> Path:
        self._write(prefix / "include/infiniband/verbs.h", "")
        self._library(prefix / "lib/libibverbs.so", "ibv_get_device_list")
        return prefix

    def nccl(self, prefix: Path, minor: int = 20, file: str = "libnccl.so") -> Path:
        version = f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {minor}\n#define NCCL_PATCH 5\n"
        self._write(prefix / "include/nccl.h", version)
        self._library(prefix / "lib" / file, "ncclGetVersion")
        return prefix

    def toolkit(self, prefix: Path, release: str = "12.4", error: str = "cicc: not found") -> Path:
        """Install an nvcc that answers questions, and fails to compile."""
        self._write(prefix / "bin/nvcc", _NVCC.format(release=release, error=error))
        (prefix / "bin/nvcc").chmod(0o755)
        return prefix

    def configure(
        self, source: Path = ROOT, env: dict | None = None, **options: object
    ) -> CommandResult:
        defines = [f"-D{name}={value}" for name, value in (self.options | options).items()]
        return self.run("cmake", "-GNinja", "-S", source, "-B", self.build, *defines, env=env)

    def run(self, *command: object, env: dict | None = None) -> CommandResult:
        done = subprocess.run(
            [str(word) for word in command],
            env=self.env | {name: str(value) for name, value in (env or {}).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        return CommandResult(done.returncode == 0, " ".join(done.stdout.split()))

    def _write(self, path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def _library(self, path: Path, function: str, result: int = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-xc", "-", "-shared", "-nostdlib", f"-Wl,-soname,{path.name}", "-o", path]
        source = f"int {function}(void) {{ return {result}; }}"
        compiler = self.env.get("CXX", "c++")
        subprocess.run([compiler, *flags], input=source, text=True, check=True, timeout=60)


@pytest.fixture
def machine(tmp_path):
    for tool in ("cmake", "ninja", os.environ.get("CXX", "c++")):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    return Machine(tmp_path.resolve())
