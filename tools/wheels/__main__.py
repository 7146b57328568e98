"""Builds the manylinux wheels, into dist/wheels/."""

import argparse
import shutil
import sys
from pathlib import Path

from tools.release import ROOT
from tools.release.exit_status import exit_status_of
from tools.release.locks import locked
from tools.release.programs import ENVIRONMENT, output_of

from .build import Workspace
from .targets import TARGETS

OUTPUT = ROOT / "dist" / "wheels"


def _name(text: str) -> str:
    # Python 3.12's argparse checks an empty list against `choices`, and refuses it.
    if text not in TARGETS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(TARGETS)}")
    return text


def _build(names: list[str]) -> None:
    folder = Path(output_of(ENVIRONMENT, "home"), "wheels.build")
    with locked(folder, seconds=0):
        workspace = Workspace(folder / "work")
        wheels = []
        for name in names:
            print(f"Building the wheel {name}", flush=True)
            wheels.append(workspace.build(TARGETS[name]))
        # Only now, so that a failed build leaves the earlier wheels, and versions never mix.
        shutil.rmtree(OUTPUT, ignore_errors=True)
        OUTPUT.mkdir(parents=True)
        for wheel in wheels:
            print("Wrote", Path(shutil.copy(wheel, OUTPUT)).relative_to(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument(
        "names", nargs="*", type=_name, metavar="WHEEL", help=f"default: {' '.join(TARGETS)}"
    )
    names = parser.parse_args().names
    return exit_status_of(lambda: _build(list(dict.fromkeys(names or TARGETS))))


if __name__ == "__main__":
    sys.exit(main())
