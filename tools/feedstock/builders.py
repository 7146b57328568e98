"""The ways to build and test one configuration. Each returns the packages that passed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import BuildError
from .checkout import snapshot
from .configs import Config
from .runner import Runner
from .workspace import Workspace

# Each builder's environment and program.
CONDA_BUILDERS = {"conda-build": ("feedstock", "conda-build"), "boa": ("boa", "conda-mambabuild")}


@dataclass(frozen=True)
class BuildRequest:
    """The options that all builds of a run share. `source` is a copy of the checkout."""

    workspace: Workspace
    source: Path
    release: bool
    framework: str | None

    def pins(self, config: Config, feedstock: Path) -> Path:
        """The configuration's file in a copy of the feedstock, narrowed to the framework."""
        path = feedstock / ".ci_support" / f"{config.name}.yaml"
        if self.framework:
            only = f"framework:\n- {self.framework}\n"
            path.write_text(re.sub(r"(?m)^framework:\n(- .*\n)+", only, path.read_text()))
        return path


def build_with_conda(
    builder: str, request: BuildRequest, config: Config, runner: Runner
) -> list[Path]:
    environment, program = CONDA_BUILDERS[builder]
    channel = request.workspace.scratch / "conda-bld"
    # The conda-build under boa would write .tar.bz2, and has no option to say otherwise.
    settings = request.workspace.scratch / "condarc.yaml"
    settings.write_text("conda_build:\n  pkg_format: 2\n")
    variables = {
        "CONDARC": str(settings),
        # Apart from other checkouts, whose packages have the same names and other contents.
        "CONDA_PKGS_DIRS": str(request.workspace.home / "conda-pkgs"),
        # Or each of some fifty solves would fetch conda-forge's index again.
        "CONDA_LOCAL_REPODATA_TTL": "3600",
        # It checks every file of every package in the cache, each time one is linked.
        "CONDA_SAFETY_CHECKS": "disabled",
        **os.environ,
        "COMMLIB_SOURCE": "release" if request.release else "",
        # The solves must not depend on whether this machine has a driver.
        "CONDA_OVERRIDE_CUDA": config.cuda or "",
        "CONDA_REGISTER_ENVS": "false",
        # --skip-existing also reads conda's default build folders, which need not be channels.
        "CONDA_ALLOW_NON_CHANNEL_URLS": "true",
    }

    def run(*arguments: str | Path) -> None:
        common = [f"--croot={channel}", "--override-channels", "--channel=conda-forge"]
        command = request.workspace.command(
            environment, program, *common, "--no-anaconda-upload", *arguments
        )
        runner.run(command, variables, request.source)

    pins = request.pins(config, request.source)
    if builder == "boa":
        runner.announce("boa has no stable ABI, so its packages serve only Python 3.11 and 3.12")
        # Its conda-build crashes on a package that uses only some keys of a zipped group. Within
        # one configuration each of those keys has a single value, so the group says nothing.
        pins.write_text(re.sub(r"(?m)^zip_keys:\n([- ] .*\n)+", "", pins.read_text()))
    earlier = _packages(channel, config)
    run(
        request.source / "recipe",
        f"--variant-config-files={pins}",
        "--error-overlinking",
        "--no-test",
        # The core and its Python package are the same in every configuration. Their tests are a
        # step of their own, because conda-build would run those of a skipped package again.
        *(["--skip-existing"] if earlier else []),
    )
    built = _check_and_sort(request, config, _packages(channel, config) - earlier)
    run("--test", *built)
    return built


def require_docker() -> None:
    advice = "Leave out --docker to build on this machine."
    if not shutil.which("docker"):
        raise BuildError(f"--docker needs Docker, and there is none on PATH. {advice}")
    try:
        done = subprocess.run(["docker", "info"], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise BuildError(f"the Docker engine did not answer in a minute. {advice}") from None
    if done.returncode:
        raise BuildError(f"the Docker engine cannot be used: {done.stderr.strip()}\n{advice}")


def build_with_docker(request: BuildRequest, config: Config, runner: Runner) -> list[Path]:
    # conda-smithy's scripts mount the recipe away from the checkout, and build inside the
    # feedstock, which conda-build then refuses to copy. So the sources get a folder of their own.
    feedstock = request.workspace.scratch / config.name
    snapshot(request.source, feedstock)
    snapshot(request.source, feedstock / "checkout")
    request.pins(config, feedstock)
    variables = {
        "CONFIG": config.name,
        "COMMLIB_SOURCE": "release" if request.release else "/home/conda/feedstock_root/checkout",
        "CONDA_OVERRIDE_CUDA": config.cuda or "",
        "CONDA_FORGE_DOCKER_RUN_ARGS": "--rm --init -e COMMLIB_SOURCE -e CONDA_OVERRIDE_CUDA "
        + os.environ.get("CONDA_FORGE_DOCKER_RUN_ARGS", ""),
        "FEEDSTOCK_NAME": "commlib-feedstock",
        "UPLOAD_PACKAGES": "False",
        "IS_PR_BUILD": "True",
        # Without these two the script asks for a terminal, and for the copy's git history.
        "CI": os.environ.get("CI") or "local",
        "sha": os.environ.get("sha") or "local",  # noqa: SIM112
    }
    runner.run(["bash", ".scripts/run_docker_build.sh"], variables, feedstock)
    return _check_and_sort(request, config, _packages(feedstock / "build_artifacts", config))


def _packages(channel: Path, config: Config) -> set[Path]:
    patterns = [f"{f}/*.{e}" for f in (config.platform, "noarch") for e in ("conda", "tar.bz2")]
    return {package for pattern in patterns for package in channel.glob(pattern)}


def _check_and_sort(request: BuildRequest, config: Config, packages: set[Path]) -> list[Path]:
    """Put the packages in the order of building, and fail if a cell was skipped."""
    names = {package.name.rsplit("-", 2)[0] for package in packages}
    for framework in [request.framework] if request.framework else config.frameworks:
        if f"commlib-{framework}" not in names:
            raise BuildError(
                f"{config.name} made no commlib-{framework}. If conda-forge or conda's local "
                "channel already has this build, raise build_number in recipe/meta.yaml."
            )
    return sorted(packages, key=lambda path: path.stat().st_mtime)
