"""The recipe cross-compiles libcommlib for linux-aarch64, and its package runs under qemu-user."""

import platform
import shutil
from pathlib import Path

import pytest
import yaml

from tools.feedstock.checkout import snapshot

ROOT = Path(__file__).parents[2]
EMULATOR = "qemu-aarch64"


def recipe_of_the_core(folder):
    """conda-build has no option to build one output, and solves for all before it builds any."""
    snapshot(ROOT, folder)
    recipe = folder / "recipe"
    text = (recipe / "meta.yaml").read_text()
    others = slice(text.index("  - name: commlib-base\n"), text.index("\nabout:\n"))
    (recipe / "meta.yaml").write_text(text[: others.start] + text[others.stop :])
    return recipe


@pytest.mark.matrix
@pytest.mark.timeout(2400)
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the packages are built natively here")
@pytest.mark.skipif(not shutil.which(EMULATOR), reason=f"Debian has {EMULATOR} in qemu-user")
def test_a_program_runs_with_the_cross_compiled_core(in_feedstock, tmp_path):
    config = ROOT / ".ci_support/linux_aarch64_cuda_compiler_versionNone.yaml"
    pins = yaml.safe_load(config.read_text())
    # Every OpenSSL 3 has the same ABI, and a mirror may keep few builds for Arm.
    (tmp_path / "pins.yaml").write_text(yaml.safe_dump(pins | {"openssl": ["3"]}))
    built, prefix = tmp_path / "built", tmp_path / "env"
    core = recipe_of_the_core(tmp_path / "source")
    for recipe in (core, Path(__file__).with_name("downstream")):
        in_feedstock(
            *("conda-build", recipe, "-m", tmp_path / "pins.yaml", "--croot", built),
            *("--override-channels", "-c", "conda-forge"),
            *("--error-overlinking", "--no-anaconda-upload", "--no-test"),
        )

    (glibc,) = pins["c_stdlib_version"]
    in_feedstock(
        *("conda", "create", "--yes", "--prefix", prefix),
        *("--override-channels", "-c", built, "-c", "conda-forge"),
        *("downstream", f"sysroot_linux-aarch64={glibc}"),
        CONDA_SUBDIR="linux-aarch64",
        CONDA_OVERRIDE_GLIBC=glibc,
    )
    # The oldest glibc that the package allows, and the oldest kind of processor.
    system = "-L", prefix / "aarch64-conda-linux-gnu/sysroot", "-cpu", "cortex-a53"
    done = in_feedstock(EMULATOR, *system, prefix / "bin/allreduce")
    assert sorted(done.stdout.splitlines()) == [
        f"rank {rank}: 1000 of 1000 sums are right" for rank in (0, 1)
    ]
