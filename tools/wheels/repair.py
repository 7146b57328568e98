"""Turns a wheel that runs in the build's environment into a manylinux wheel."""

import platform
from pathlib import Path

from tools.release.programs import output_of

from . import licenses
from .targets import Target

# The glibc of the sysroot in environments/wheels.txt.
_PLATFORM = f"manylinux_2_28_{platform.machine()}"


def repair(wheel: Path, target: Target, scratch: Path) -> Path:
    output_of("wheel", "unpack", "--dest", scratch, wheel)
    (tree,) = scratch.iterdir()
    # conda's compiler adds its environment to the search path, and auditwheel would leave it there.
    # The top CMakeLists.txt says why this is an RPATH and not a RUNPATH.
    search_path = ":".join(target.library_path)
    output_of("patchelf", "--force-rpath", "--set-rpath", search_path, *tree.rglob("*.so"))
    (dist_info,) = tree.glob("*.dist-info")
    licenses.add(target.licenses, dist_info)
    output_of("wheel", "pack", "--dest-dir", scratch, tree)

    output = scratch / "audited"
    output_of(
        *("auditwheel", "repair", f"--plat={_PLATFORM}", "--only-plat", f"--wheel-dir={output}"),
        *(f"--exclude={library}" for library in target.from_other_wheels),
        scratch / wheel.name,
    )
    (repaired,) = output.iterdir()
    if "-abi3-" in repaired.name:
        output_of("abi3audit", "--strict", "--verbose", repaired)
    return repaired
