"""`commlib doctor`: say what works in this installation, and how to fix the rest."""

import argparse
import os
import sys

from commlib.cli.values import positive_seconds
from commlib.doctor import FRAMEWORKS


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this installation and this host",
        description="Report what was built, what loads and why not, with a fix for each problem, "
        "then run a self-test on two ranks. Exit with status 1 if something is broken.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--frameworks",
        type=_frameworks,
        default=list(FRAMEWORKS),
        metavar="LIST",
        help=f"which of {','.join(FRAMEWORKS)} to import, or none (default: all)",
    )
    parser.add_argument(
        "-H",
        "--hosts",
        type=_hosts,
        default=[],
        metavar="LIST",
        help="also start a rank on each of these hosts through ssh, and compare their keys",
    )
    parser.add_argument(
        "--no-self-test", dest="self_test", action="store_false", help="skip the self-test"
    )
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long a driver, plugin, framework or self-test may take (default: %(default)g)",
    )
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from commlib.doctor import report
    from commlib.doctor.diagnose import diagnose
    from commlib.doctor.findings import healthy

    if os.isatty(2):
        print(f"Checking; a step that hangs is given {arguments.timeout:g} s.", file=sys.stderr)
    try:
        findings = diagnose(
            arguments.frameworks, arguments.self_test, arguments.timeout, arguments.hosts
        )
    except OSError as error:  # No temporary folder, say, or no more processes.
        print(f"commlib: cannot run the checks: {error}", file=sys.stderr)
        return 1
    report.show(findings, as_json=arguments.json)
    return 0 if healthy(findings) else 1


def _hosts(text: str) -> list[str]:
    from commlib.runtime.hosts import parse_hosts

    try:
        return [host.name for host in parse_hosts(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _frameworks(text: str) -> list[str]:
    # The conda package is commlib-pytorch, so people will type that.
    names = {name.strip().replace("pytorch", "torch") for name in text.lower().split(",")}
    if names != {"none"} and not names <= FRAMEWORKS.keys():
        raise argparse.ArgumentTypeError(
            f"must be none or a list from {','.join(FRAMEWORKS)}, not {text!r}"
        )
    return [name for name in FRAMEWORKS if name in names]
