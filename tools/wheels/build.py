"""Compiles wheels from the checkout's sdist."""

import platform
import shutil
import sys
import tarfile
from pathlib import Path

from tools.release import ROOT
from tools.release.programs import ENVIRONMENT, run

from . import openssl
from .repair import repair
from .targets import Target

_BUILD = ("-m", "build", "--no-isolation", "--skip-dependency-check")


class Workspace:
    """Each wheel is built at the same paths, so that ccache compiles the core only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        shutil.rmtree(folder, ignore_errors=True)
        self._openssl = openssl.relocatable_copy(folder / "openssl")
        # An sdist has no ignored files, and does not change if the checkout does.
        run(sys.executable, *_BUILD, "--sdist", "--outdir", folder, ROOT, minutes=10, capture=True)
        (sdist,) = folder.glob("*.tar.gz")
        with tarfile.open(sdist) as archive:
            archive.extractall(folder, filter="data")
        self._source = folder / sdist.name.removesuffix(".tar.gz")

    def build(self, target: Target) -> Path:
        """Return the finished wheel."""
        scratch = self._folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        project = self._source / target.project
        # A project in a subfolder cannot name a licence outside it.
        (project / "LICENSE.txt").write_bytes((ROOT / "LICENSE.txt").read_bytes())
        prefix = run(ENVIRONMENT, "path", target.environment, minutes=60, capture=True)
        defines = {
            "COMMLIB_CUDA": "ON" if target.has_cuda else "OFF",
            # UCX and rdma-core load drivers that must match the host's, so a copy would not do.
            "COMMLIB_UCX": "OFF",
            "COMMLIB_STATIC_OPENSSL": "ON",
            "OPENSSL_ROOT": self._openssl,
            "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        }
        run(
            Path(prefix, "bin", "python"),
            *(*_BUILD, "--wheel", "--outdir", scratch, f"-Cbuild-dir={scratch / 'build'}"),
            *(f"-Ccmake.define.{name}={value}" for name, value in defines.items()),
            project,
            minutes=120,
        )
        (wheel,) = scratch.glob("*.whl")
        if wheel.stem.endswith(platform.machine()):
            wheel = repair(wheel, target, scratch / "repair")
        return Path(shutil.move(wheel, self._folder))
