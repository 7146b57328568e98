"""`python -m commlib.torch_distributed`: runs a program whose requests for Gloo get commlib.

This process sets a variable, and replaces itself with the Python that runs the program. So the
program starts exactly as it would alone, and the processes that it starts inherit the variable.
`_commlib_torch` reads the variable in each of them, when it imports PyTorch.
"""

import os
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, entry_points, version

from _commlib_torch import REPLACE_VARIABLE

_MODULE = "commlib.torch_distributed"
_USAGE = f"usage: python -m {_MODULE} [--nccl] (SCRIPT | -m MODULE) [ARGUMENT ...]"
_HELP = f"""{_USAGE}

Run a Python program, and give it commlib wherever it asks torch.distributed for Gloo.
That holds for the processes that it starts, too.

options:
  -h, --help  show this help and exit
  --nccl      also give it commlib wherever it asks for NCCL"""


def main() -> int:
    """Run the program. This returns, with an exit status, only if there is none to run."""
    program, replaced = sys.argv[1:], "gloo"
    if program[:1] == ["--nccl"]:
        program, replaced = program[1:], "gloo,nccl"
    if program[:1] in (["-h"], ["--help"]):
        print(_HELP)
        return 0
    if problem := _bad_arguments(program) or _cannot_replace():
        print(f"{_MODULE}: {problem}", file=sys.stderr)
        return 2
    os.environ[REPLACE_VARIABLE] = replaced
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *program])


def _bad_arguments(program: list[str]) -> str | None:
    if not program:
        return f"name a script or a module\n{_USAGE}"
    if program[0].startswith("--"):
        return f"unknown option {program[0]}\n{_USAGE}"
    return None


def _cannot_replace() -> str | None:
    """Return the reason for which the program would stay on Gloo, if there is one."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading commlib: unset it"
    if not entry_points(group="torch.backends", name="commlib"):
        return "PyTorch cannot find commlib's entry point: install commlib with pip or conda"
    with suppress(PackageNotFoundError):  # The program's own import will report that.
        if tuple(map(int, version("torch").split(".")[:2])) < (2, 7):
            return f"commlib needs torch 2.7 or later, but found {version('torch')}"
    return None


def _interpreter_options() -> list[str]:
    """Return the options that Python was given before `-m`, such as torchrun's `-u`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not options or not options[-1].endswith(_MODULE):  # Another program called `runpy`.
        return []
    # `-m` may end a cluster of options, and its value may follow with no space.
    cluster = options.pop().removesuffix(_MODULE) or options.pop()
    return options if cluster == "-m" else [*options, cluster.removesuffix("m")]


if __name__ == "__main__":
    sys.exit(main())
