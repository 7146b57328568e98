"""Each way to install gives a package that runs the example, away from the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from user_shell import USER_ENV, system_compiler

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
CHANNEL = ROOT / "build_artifacts"


def run(*command, cwd=None, **variables):
    env = USER_ENV | variables
    return subprocess.check_output(command, cwd=cwd, env=env, text=True, timeout=900)


def accuracy_of_example(prefix, folder):
    shutil.copy(ROOT / "examples" / "digits.py", folder)
    output = run(
        prefix / "bin/commlib", "run", "-n", "2", prefix / "bin/python", "digits.py", cwd=folder
    )
    (accuracy,) = re.findall(r"accuracy ([\d.]+)%", output)
    return float(accuracy)


@pytest.fixture
def checkout():
    return ROOT


@pytest.fixture(scope="module")
def wheel_from_sdist(tmp_path_factory):
    system_compiler()
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--outdir", folder]
    run(*build, "--sdist", ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    run("tar", "--extract", f"--file={sdist}", f"--directory={folder}")
    # Laid out as in tests/core, which has put the core in the compiler cache.
    source = folder / sdist.name.removesuffix(".tar.gz")
    run(*build, "--wheel", "--config-setting=build-dir=build", source, CCACHE_BASEDIR=str(source))
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this tree is not a git checkout")
    return f"git+{ROOT.as_uri()}"


# Each compiles the core. The sdist has the fewest files, so it is the likeliest to lack one.
@pytest.mark.parametrize(
    "source",
    [
        "wheel_from_sdist",
        pytest.param("checkout", marks=pytest.mark.thorough),
        pytest.param("git_url", marks=pytest.mark.thorough),
    ],
)
def test_pip(source, request, tmp_path):
    system_compiler()
    prefix, package = tmp_path / "venv", request.getfixturevalue(source)
    run(sys.executable, "-m", "venv", prefix)
    run(prefix / "bin/python", "-m", "pip", "install", package, "scikit-learn")
    assert accuracy_of_example(prefix, tmp_path) > 95


IMPORTS = """
import importlib, os, sys
sys.path += sys.argv[1:3]
for name in sys.argv[3:]:
    importlib.import_module(name)
import commlib
print(commlib._core.__file__, commlib.init().allreduce(7))
print(*{line.split()[-1] for line in open("/proc/self/maps")})
"""


@pytest.mark.parametrize(
    "order", ["commlib torch", "torch commlib", "commlib tensorflow", "commlib jax"]
)
def test_a_build_by_the_system_compiler_imports_in_any_order(wheel_from_sdist, order, tmp_path):
    """A conda environment's frameworks need a newer C++ runtime than the system's."""
    with zipfile.ZipFile(wheel_from_sdist) as wheel:
        wheel.extractall(tmp_path)
    # Without `site`, which would bring in the editable install.
    folders = tmp_path, sysconfig.get_path("platlib")
    result, mapped = run(sys.executable, "-S", "-c", IMPORTS, *folders, *order.split()).splitlines()
    assert result.startswith(str(tmp_path))
    assert result.endswith(" 7")
    for runtime in ("libstdc++.so.6", "libgcc_s.so.1", "libssl.so.3", "libcrypto.so.3"):
        if (own := Path(sys.base_prefix, "lib", runtime)).exists():
            assert str(own.resolve()) in mapped.split()


@pytest.mark.parametrize("python", ["python=3.11", "python=3.12", "python>=3.13"])
def test_conda(python, tmp_path):
    if not (CHANNEL / "noarch" / "repodata.json").exists():
        pytest.skip("there is no channel: `make packages` builds it")
    tool = run(ROOT / "scripts" / "environment", "tool").strip()
    prefix = tmp_path / "env"
    # A copy, because micromamba cannot read a channel whose path holds a space.
    channel = shutil.copytree(CHANNEL, tmp_path / "channel")
    channels = ["--override-channels", "-c", channel, "-c", "conda-forge"]
    run(tool, "create", "--yes", "--prefix", prefix, *channels, "commlib", python, "scikit-learn")
    assert accuracy_of_example(prefix, tmp_path) > 95
