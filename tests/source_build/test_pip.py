"""The same settings through pip. Nothing is compiled."""

import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def pip_wheel(machine):
    for module in ("nanobind", "pip", "scikit_build_core"):
        pytest.importorskip(module)

    def pip_wheel(*options, env):
        hiding = [f"-Ccmake.define.{name}={value}" for name, value in machine.options.items()]
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        command = [sys.executable, "-m", "pip", "wheel", ROOT, "--wheel-dir", machine.folder]
        return machine.run(*command, *offline, *hiding, *options, env=env)

    return pip_wheel


def test_settings_arrive_from_options_and_from_the_environment(machine, pip_wheel):
    result = pip_wheel(
        "-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=8.0;9.0",
        f"-Ccmake.define.NCCL_ROOT={machine.nccl(machine.folder / 'nccl')}",
        env={"CUDAToolkit_ROOT": machine.toolkit(machine.folder / "toolkit")},
    )
    assert "cannot build for compute capability 9.0. It has 7.5 8.0 10.0." in result.error


def test_the_choice_is_printed_and_kept_in_the_package(machine, pip_wheel):
    only_choices = ["-Cbuild.targets=help", "-Cinstall.components=choices"]
    result = pip_wheel("--verbose", *only_choices, env={"COMMLIB_CUDA": "OFF"})
    assert result.choice("CUDA") == "no COMMLIB_CUDA is OFF"
    (wheel,) = machine.folder.glob("*.whl")
    (metadata,) = (path for path in zipfile.Path(wheel).iterdir() if path.suffix == ".dist-info")
    assert "CUDA plugin: no\n  COMMLIB_CUDA is OFF\n" in (metadata / "plugins.txt").read_text()
