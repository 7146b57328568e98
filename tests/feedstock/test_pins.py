"""The pins that the configurations have, and those that they get when conda-forge's move."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
TOOLCHAIN = ("c_compiler_version", "cxx_compiler_version", "c_stdlib_version")
ZIPPED = [*TOOLCHAIN, "fortran_compiler_version", "cuda_compiler_version"]
RENDERED = [yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob(".ci_support/*.yaml"))]

# The first step of a rerender. The rest takes minutes, and only splits the result into files.
COMBINE = """
import json, sys
from conda_build.config import Config
from conda_build.variants import get_package_combined_spec
from conda_smithy.configure_feedstock import migrate_combined_spec
feedstock, pinning = sys.argv[1:]
config = Config(exclusive_config_files=[pinning], platform="linux", arch="64", variant={})
pins, _ = get_package_combined_spec(f"{feedstock}/recipe", config=config)
pins = migrate_combined_spec(pins, feedstock, config, {"exclusive_config_file": pinning})
print(json.dumps(pins))
"""


def rendered(key):
    return {value for pins in RENDERED for value in pins[key]}


@pytest.fixture
def combined_with(in_feedstock, tmp_path):
    """Gives our pins under a conda-forge-pinning that has these rows of CUDA, GCC and glibc."""

    def combine(rows, **others):
        for folder in ("recipe", ".ci_support/migrations"):
            shutil.copytree(ROOT / folder, tmp_path / "feedstock" / folder)
        # With this folder, conda-smithy deletes the migrations that conda-forge has ended.
        (tmp_path / "share/conda-forge/migrations").mkdir(parents=True)
        cuda, gcc, glibc = map(list, zip(*rows, strict=True))
        pins = dict(zip(ZIPPED, [gcc, gcc, glibc, gcc, cuda], strict=True))
        pinning = tmp_path / "conda_build_config.yaml"
        pinning.write_text(json.dumps(pins | others | {"zip_keys": [ZIPPED]}))
        arguments = tmp_path / "feedstock", pinning
        done = in_feedstock("python", "-c", COMBINE, *arguments, CF_CUDA_ENABLED="True")
        return json.loads(done.stdout.splitlines()[-1])

    return combine


@pytest.mark.parametrize("key", [*TOOLCHAIN, "openssl", "rdma_core", "ucx"])
def test_the_configurations_agree_on_what_their_shared_packages_use(key):
    assert len(rendered(key)) == 1


def test_python_min_is_the_oldest_python_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {f">={version}" for version in rendered("python_min")} == {project["requires-python"]}


@pytest.mark.install
@pytest.mark.parametrize(
    "rows",
    [
        [("None", "15", "2.17"), ("12.9", "14", "2.17")],
        [("None", "15", "2.17"), ("12.9", "14", "2.17"), ("13.0", "15", "2.28")],
    ],
    ids=["CUDA 13.0 is a migration", "CUDA 13.0 is a default"],
)
def test_one_compiler_and_glibc_where_conda_forge_has_several(combined_with, rows):
    pins = combined_with(rows)
    assert set(pins["cuda_compiler_version"]) == rendered("cuda_compiler_version")
    for key in TOOLCHAIN:
        assert pins[key] == [*rendered(key)] * len(pins["cuda_compiler_version"])


@pytest.mark.install
def test_an_older_pin_of_conda_forge_is_raised_and_a_newer_one_is_taken(combined_with):
    pins = combined_with([("None", "14", "2.17")], ucx=["1.20"], rdma_core=["999"])
    assert int(pins["ucx"][0].removeprefix("1.")) >= 22
    assert pins["rdma_core"] == ["999"]
