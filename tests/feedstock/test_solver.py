"""What a solver picks from the channel, by dry runs with a simulated driver."""

import functools
import json
import re

import pytest

pytestmark = pytest.mark.timeout(600)

# The package that has the CUDA builds, and the oldest release that its adapter takes.
FRAMEWORKS = {"pytorch": "pytorch>=2.7", "tensorflow": "tensorflow>=2.18", "jax": "jaxlib>=0.6"}
CUDA = {"cuda130": "13.0", "cuda129": "12.9"}
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
MPIS = ["openmpi", "mpich"]


@pytest.fixture(scope="module", params=["conda", "mamba"])
def solve(request, channel, conda_tool, in_feedstock, tmp_path_factory):
    """Gives each package's version and build string, or None if there is no solution."""
    if request.param == "mamba" and not conda_tool.endswith("mamba"):
        pytest.skip("it needs micromamba or mamba")
    # They share libsolv, but each orders the request and the candidates in its own way.
    program = "conda" if request.param == "conda" else conda_tool
    prefix = tmp_path_factory.mktemp("solve") / "env"

    @functools.cache
    def dry_run(*specs, driver="", first=None):
        channels = [f"--channel={c}" for c in (first, channel.path, "conda-forge") if c]
        done = in_feedstock(
            *(program, "create", "--dry-run", "--json", "--yes", "--prefix", prefix),
            *("--override-channels", *channels, *specs),
            check=False,
            CONDA_OVERRIDE_CUDA=driver,
        )
        if done.returncode:
            output = done.stdout + done.stderr
            assert re.search("solver_problems|Unsatisfiable|PackagesNotFound", output), output
            return None
        return {
            record["name"]: (record["version"], record["build_string"])
            for record in json.loads(done.stdout)["actions"]["LINK"]
        }

    return dry_run


def major(version):
    return int(version.split(".")[0])


def assert_all_for(device, picked):
    """Our packages are this device's, and nothing in the environment is for another CUDA."""
    ours = {n: b for n, (_, b) in picked.items() if "commlib" in n and re.match("cpu|cuda", b)}
    assert "commlib" in ours
    assert all(build.startswith(f"{device}_") for build in ours.values()), ours
    assert "libcommlib-ucx" in picked
    if device == "cpu":
        assert not {"libcommlib-cuda", "nccl", "cuda-cudart"} & set(picked)
        return
    assert "libcommlib-cuda" in ours
    majors = {major(picked[name][0]) for name in ("cuda-version", "cuda-cudart")}
    majors |= {int(m[1]) for _, build in picked.values() if (m := re.match(r"cuda(\d\d)", build))}
    assert majors == {major(CUDA[device])}


def best_cell(solve, framework, driver):
    """Ask conda-forge alone for which of our CUDA versions the framework has a build."""
    for device, version in CUDA.items():
        build = f"{FRAMEWORKS[framework]}[build=cuda{major(version)}*]"
        specs = (framework, build, f"cuda-version={major(version)}", "python>=3.11")
        if major(version) <= major(driver) and solve(*specs, driver=driver):
            return device
    return "cpu"


def newest(solve, name):
    """With its build, or an MPI's `external` build, which needs no UCX, would hide a conflict."""
    version, build = solve(name)[name]
    return f"{name}={version}={build}"


@pytest.mark.install
@pytest.mark.matrix
@pytest.mark.parametrize("python", PYTHONS)
def test_every_python_is_served(solve, python):
    picked = solve("commlib", f"python={python}")
    assert_all_for("cpu", picked)
    assert picked["commlib-base"][1].startswith("py311" if python == "3.11" else "py312")


@pytest.mark.install
@pytest.mark.matrix
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_with_no_driver_the_cpu_cell(solve, framework):
    picked = solve(f"commlib-{framework}")
    assert_all_for("cpu", picked)
    assert framework in picked


@pytest.mark.install
@pytest.mark.matrix
def test_ray_and_spark_go_with_a_cell(solve):
    picked = solve("commlib-ray", "commlib-spark", "commlib-pytorch")
    assert_all_for("cpu", picked)
    assert {"ray-core", "pyspark", "openjdk", "pytorch"} <= picked.keys()


@pytest.mark.install
@pytest.mark.matrix
@pytest.mark.parametrize("mpi", MPIS)
def test_the_newest_mpi_and_pytorch_go_with_a_cell(solve, mpi):
    others = newest(solve, mpi), f"pytorch={solve('pytorch')['pytorch'][0]}"
    picked = solve("commlib-pytorch", *others)
    assert picked, f"no solution with {others}: `make bump` takes conda-forge's newest pins"
    assert_all_for("cpu", picked)


@pytest.mark.matrix
@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("device", CUDA)
def test_the_newest_mpi_goes_with_cuda(solve, device, mpi):
    other, driver = newest(solve, mpi), CUDA[device]
    if not solve(other, f"cuda-version={major(driver)}", driver=driver):
        pytest.skip(f"even without commlib, {other} cannot be installed with CUDA {major(driver)}")
    picked = solve(f"commlib=*={device}*", other, driver=driver)
    assert picked, f"no solution with {other}"
    assert_all_for(device, picked)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("driver", "device"),
    [("", "cpu"), ("11.8", "cpu"), ("12.4", "cuda129"), ("13.0", "cuda130"), ("13.2", "cuda130")],
)
def test_commlib_follows_the_driver(solve, driver, device):
    picked = solve("commlib", driver=driver)
    assert_all_for(device, picked)
    assert picked["commlib-base"][1].startswith("py312"), "a new environment got Python 3.11"


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("driver", "beside"), [("12.9", ()), ("13.0", ()), ("13.0", ("commlib",))], ids=str
)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_with_a_driver_the_newest_cell_that_the_framework_serves(solve, framework, driver, beside):
    device = best_cell(solve, framework, driver)
    picked = solve(*beside, f"commlib-{framework}", driver=driver)
    assert_all_for(device, picked)
    if device != "cpu":
        assert picked[FRAMEWORKS[framework].partition(">")[0]][1].startswith("cuda")


@pytest.mark.matrix
def test_a_cell_is_taken_as_soon_as_the_framework_serves_it(solve, channel, tmp_path):
    subdir = channel.packages["libcommlib", ""]["subdir"]
    record = {
        "name": "tensorflow",
        "version": "99",
        "build": "cuda130_0",
        "build_number": 0,
        "depends": ["__cuda", "cuda-version >=13,<14"],
        "subdir": subdir,
        "size": 1,
        "md5": "0" * 32,
    }
    for name, packages in {subdir: {"tensorflow-99-cuda130_0.conda": record}, "noarch": {}}.items():
        index = {"info": {"subdir": name}, "packages": {}, "packages.conda": packages}
        (tmp_path / name).mkdir()
        (tmp_path / name / "repodata.json").write_text(json.dumps(index))

    picked = solve("commlib-tensorflow", driver="13.0", first=tmp_path)
    assert_all_for("cuda130", picked)
    assert "_any_" not in picked["commlib-tensorflow"][1]


@pytest.mark.matrix
@pytest.mark.parametrize("device", CUDA)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_cell_can_be_had_by_name(solve, framework, device):
    assert_all_for(device, solve(f"commlib-{framework}=*={device}*", driver="13.0"))


@pytest.mark.matrix
def test_cuda_versions_cannot_be_mixed(solve):
    assert solve("commlib-jax=*=cuda129*", "commlib-pytorch=*=cuda130*", driver="13.0") is None
    assert solve("commlib=*=cuda130*", "jaxlib=*=cuda12*", driver="13.0") is None
    assert solve("libcommlib-cuda=*=cuda130*", driver="12.9") is None
