"""What the built packages declare, link and hold."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = ("pytorch", "tensorflow", "jax")
CUDA = {"cuda129": "12.9", "cuda130": "13.0"}
CUDA_FLAVORS = [*CUDA, *(f"{device}_any" for device in CUDA)]
RUNTIMES = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux"
MODULES = ("_core", "_xla_ffi", "_xla_mpi")
# Each file of licenses/, and text that its code leaves in a library.
THIRD_PARTIES = {
    "gcc-runtime.txt": b"GCC: (",
    "nanobind.txt": b"nanobind.nb_func",
    "robin-map.txt": b"The hash table exceeds its maximum size",
}


def cpu(*values):
    return pytest.param(*values, marks=[pytest.mark.install, pytest.mark.matrix])


def cuda(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


# A package is named here by its name, and by the part of its build string before the hash.
DEPENDENTS = [
    cpu("commlib-base", "py311"),
    cpu("commlib-base", "py312"),
    cpu("libcommlib-ucx", ""),
    cpu("commlib", "cpu"),
    *(cuda("libcommlib-cuda", device) for device in CUDA),
    *(cuda("commlib", flavor) for flavor in CUDA_FLAVORS),
]
CELLS = [
    *(cpu(f"commlib-{name}", "cpu") for name in FRAMEWORKS),
    *(cuda(f"commlib-{name}", flavor) for name in FRAMEWORKS for flavor in CUDA_FLAVORS),
]
COMPILED = [
    cpu("libcommlib", ""),
    *(package for package in DEPENDENTS if package.values[0] != "commlib"),
]


@pytest.fixture(scope="module")
def unpacked(channel, in_feedstock, tmp_path_factory):
    @functools.cache
    def unpack(name, flavor=""):
        folder = tmp_path_factory.mktemp(name)
        in_feedstock("cph", "extract", "--dest", folder, channel.packages[name, flavor]["path"])
        return folder

    return unpack


def readelf(option, library):
    program = shutil.which(os.environ.get("READELF", "readelf"))
    if not program:
        pytest.skip("it needs readelf, from binutils")
    return subprocess.check_output([program, "--wide", option, library], text=True, timeout=60)


def needed(library):
    """The libraries that it links, apart from the C and C++ runtimes."""
    names = re.findall(r"\(NEEDED\).*\[(.*)\]", readelf("--dynamic", library))
    assert "libc.so.6" in names
    return {name.partition(".so")[0] for name in names if not re.match(RUNTIMES, name)}


def exported(library):
    rows = [line.split() for line in readelf("--dyn-syms", library).splitlines()]
    symbols = [row for row in rows if len(row) == 8 and row[6].isdigit() and row[4] != "LOCAL"]
    return {row[7].partition("@")[0] for row in symbols}


def bounds(record):
    return dict(dependency.partition(" ")[::2] for dependency in record["depends"])


def built_against(folder, name):
    """The version in the host environment, which conda-build records with the recipe."""
    recipe = (folder / "info/recipe/meta.yaml").read_text()
    return re.search(rf"- {name} (\d[\d.]*) \w+$", recipe.partition("  host:")[2], re.M)[1]


@pytest.mark.parametrize(("name", "flavor"), DEPENDENTS)
def test_the_core_is_pinned_exactly(channel, name, flavor):
    assert channel.pin("libcommlib") in channel.packages[name, flavor]["depends"]


@pytest.mark.parametrize(("name", "flavor"), CELLS)
def test_a_cell_has_its_framework_and_its_own_commlib(channel, name, flavor):
    record = channel.packages[name, flavor]
    assert channel.pin("commlib", flavor) in record["depends"]
    assert name.removeprefix("commlib-") in bounds(record)


@pytest.mark.parametrize(("name", "flavor"), [p for p in DEPENDENTS if p.values[0] == "commlib"])
def test_commlib_has_the_plugins_of_its_configuration(channel, name, flavor):
    plugins = {d for d in channel.packages[name, flavor]["depends"] if d.startswith("libcommlib-")}
    expected = {channel.pin("libcommlib-ucx")}
    if flavor != "cpu":
        expected.add(channel.pin("libcommlib-cuda", flavor.removesuffix("_any")))
    assert plugins == expected


@pytest.mark.install
@pytest.mark.matrix
def test_the_core(channel, unpacked):
    library = unpacked("libcommlib") / "lib/libcommlib.so"
    assert needed(library) == {"libssl", "libcrypto"}
    assert "commlib_allreduce" in exported(library)
    assert {name for name in exported(library) if not name.startswith("commlib_")} == set()
    depends = set(bounds(channel.packages["libcommlib", ""]))
    assert depends == {"__glibc", "libgcc", "libstdcxx", "openssl"}


@pytest.mark.install
@pytest.mark.matrix
def test_the_ucx_plugin(channel, unpacked):
    folder = unpacked("libcommlib-ucx")
    library = folder / "lib/libcommlib-ucx.so"
    assert {"libucp", "libibverbs"} <= needed(library) <= {"libucp", "libucs", "libibverbs"}
    assert exported(library) == {"commlib_plugin_entry"}

    depends = bounds(channel.packages["libcommlib-ucx", ""])
    ucx = built_against(folder, "ucx")
    major, minor = map(int, ucx.split(".")[:2])
    assert depends["ucx"].startswith(f">={ucx},<{major}.{minor + 1}.")
    assert depends["rdma-core"] == f">={built_against(folder, 'rdma-core')}"
    assert not [name for name in depends if "cuda" in name]


@pytest.mark.matrix
@pytest.mark.parametrize("device", CUDA)
def test_the_cuda_plugin(channel, unpacked, device):
    folder = unpacked("libcommlib-cuda", device)
    library = folder / "lib/libcommlib-cuda.so"
    assert needed(library) == {"libcudart", "libnccl"}
    assert exported(library) == {"commlib_plugin_entry"}
    network = folder / "lib/commlib-nccl-net.so"
    assert needed(network) == {"libcommlib"}
    assert exported(network) == {"commlib_plugin_entry", "ncclNetPlugin_v6"}
    assert "soname: [libnccl-net.so]" in readelf("--dynamic", network)

    depends = bounds(channel.packages["libcommlib-cuda", device])
    major = int(CUDA[device].split(".")[0])
    cudart = built_against(folder, "cuda-cudart")
    assert cudart.startswith(f"{CUDA[device]}.")
    assert depends["cuda-cudart"].startswith(f">={cudart},<{major + 1}.")
    assert depends["nccl"].startswith(f">={built_against(folder, 'nccl')},<3.")
    assert depends["cuda-version"] == f">={CUDA[device]},<{major + 1}"
    assert depends["__cuda"] == f">={major}"


@pytest.mark.parametrize(("name", "flavor"), COMPILED)
def test_no_installed_file_holds_a_build_path(unpacked, name, flavor):
    folder = unpacked(name, flavor)
    entries = json.loads((folder / "info/paths.json").read_text())["paths"]
    # The first line of the command names its Python, and conda rewrites that when it installs.
    rewritten = {e["_path"] for e in entries if "prefix_placeholder" in e}
    assert rewritten <= {"bin/commlib", "python-scripts/commlib"}

    paths = re.compile(
        rb"commlib-split_\d|_h_env|_build_env|/home/conda/|" + re.escape(bytes(ROOT))
    )
    files = [e["_path"] for e in entries if "prefix_placeholder" not in e]
    assert any(file.endswith(".so") for file in files)
    assert [file for file in files if paths.search((folder / file).read_bytes())] == []


@pytest.mark.parametrize(("name", "flavor"), COMPILED[1:])
def test_no_package_repeats_a_file_of_the_core(unpacked, name, flavor):
    def names(folder):
        return {Path(file).name for file in (folder / "info/files").read_text().splitlines()}

    assert names(unpacked(name, flavor)) & names(unpacked("libcommlib")) == set()


@pytest.mark.parametrize(("name", "flavor"), COMPILED)
def test_a_package_has_the_licences_of_the_code_in_it(unpacked, name, flavor):
    folder = unpacked(name, flavor)
    libraries = list(folder.rglob("*.so"))
    code = b"".join(library.read_bytes() for library in libraries)
    inside = [f"licenses/{file}" for file, text in THIRD_PARTIES.items() if text in code]
    licences = folder / "info/licenses"
    shipped = {str(path.relative_to(licences)): path.read_text() for path in licences.rglob("*.*")}
    assert shipped == {file: (ROOT / file).read_text() for file in ["LICENSE.txt", *inside]}
    # The C++ runtime is a dependency, and not a copy.
    assert all("[libstdc++.so.6]" in readelf("--dynamic", library) for library in libraries)


@pytest.mark.install
@pytest.mark.matrix
def test_the_build_for_python_312_uses_only_the_stable_abi(unpacked, abi3audit):
    modules = sorted(unpacked("commlib-base", "py312").rglob("*.so"))
    assert [module.name for module in modules] == [f"{name}.abi3.so" for name in MODULES]
    done = abi3audit(*modules)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(json.loads(done.stdout)["specs"]) == len(MODULES)


@pytest.mark.install
@pytest.mark.matrix
def test_the_audit_refuses_the_build_for_python_311(unpacked, abi3audit, tmp_path):
    (module,) = unpacked("commlib-base", "py311").rglob("_core.*.so")
    done = abi3audit(shutil.copy(module, tmp_path / "_core.abi3.so"))
    assert done.returncode != 0
    (audited,) = json.loads(done.stdout)["specs"].values()
    assert audited["object"]["result"]["non_abi3_symbols"]
