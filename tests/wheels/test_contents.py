"""What the wheels hold."""

import email
import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.wheels

ROOT = Path(__file__).parents[2]
MAIN = ["commlib-*-cp311-cp311-*", "commlib-*-cp312-abi3-*"]
CUDA, HOROVOD = "commlib_cuda13-*-py3-none-*", "commlib_horovod-*-py3-none-any"
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux")


@pytest.fixture
def unpack(wheel, tmp_path):
    def unpack(pattern):
        with zipfile.ZipFile(wheel(pattern)) as archive:
            archive.extractall(tmp_path)
        return tmp_path

    return unpack


def readelf(option, library):
    command = [os.environ["READELF"], "--wide", option, library]
    return subprocess.check_output(command, text=True, timeout=60)


@pytest.mark.parametrize("pattern", MAIN)
def test_the_main_wheels_hold_the_core_and_every_module(unpack, pattern):
    names = {path.name.partition(".")[0] for path in unpack(pattern).rglob("*.so")}
    assert names == {"libcommlib", "_core", "_xla_ffi", "_xla_mpi"}


def test_the_cuda_wheel_holds_only_the_plugins(unpack):
    names = {path.name for path in unpack(CUDA).glob("commlib/**/*")}
    assert names == {"libcommlib-cuda.so", "commlib-nccl-net.so"}


@pytest.mark.parametrize("pattern", [*MAIN, CUDA])
def test_a_wheel_needs_only_glibc_2_28(wheel, unpack, pattern):
    assert wheel(pattern).stem.endswith(f"-manylinux_2_28_{platform.machine()}")
    allowed = {"libcommlib.so", *(["libcudart.so.13", "libnccl.so.2"] if pattern == CUDA else [])}
    for library in unpack(pattern).rglob("*.so"):
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", readelf("--dynamic", library))
        assert {name for name in needed if not SYSTEM_LIBRARIES.match(name)} <= allowed
        minors = re.findall(r"GLIBC_2\.(\d+)", readelf("--version-info", library))
        assert max(map(int, minors)) <= 28


@pytest.mark.parametrize("pattern", MAIN)
def test_no_openssl_symbol_is_exported_or_imported(unpack, pattern):
    """Either would mix the wheel's OpenSSL with another in the same process."""
    for library in unpack(pattern).rglob("*.so"):
        symbols = readelf("--dyn-syms", library)
        assert " commlib_" in symbols
        assert not re.findall(r" (?:SSL|EVP|BIO|ERR|CRYPTO|OSSL|OPENSSL|OpenSSL)_\w+", symbols)


@pytest.mark.parametrize("pattern", [*MAIN, CUDA, HOROVOD])
def test_no_file_holds_a_path_of_this_machine(unpack, pattern):
    # The builds are made beside the environments.
    folders = [os.fsencode(folder) + b"/" for folder in (Path(sys.prefix).parent, ROOT)]
    files = [path for path in unpack(pattern).rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if any(name in path.read_bytes() for name in folders)] == []


@pytest.mark.parametrize(
    ("pattern", "others"),
    [
        *((each, ["Wenzel Jakob", "Goetghebuer", "GCC RUNTIME LIBRARY"]) for each in MAIN),
        (CUDA, ["NVIDIA", "GCC RUNTIME LIBRARY"]),
        (HOROVOD, []),
    ],
)
def test_the_licences_are_shipped_and_declared(unpack, pattern, others):
    (info,) = unpack(pattern).glob("*.dist-info")
    folder = info / "licenses"
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    texts = {name: path.read_text("utf-8", "replace") for name, path in files.items()}
    assert texts["LICENSE.txt"] == (ROOT / "LICENSE.txt").read_text()
    assert [name for name in others if name not in "".join(texts.values())] == []
    if pattern in MAIN:
        assert "Apache License" in texts["openssl/LICENSE.txt"]
    if others:
        metadata = email.message_from_bytes((info / "METADATA").read_bytes())
        assert sorted(metadata.get_all("License-File")) == sorted(texts)
