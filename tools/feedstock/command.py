"""The command line of build-locally.py."""

from __future__ import annotations

import argparse
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, BuildError, builders, channel, checkout, configs
from .configs import Config
from .runner import Runner, minutes
from .workspace import Workspace

_EXAMPLES = """\
examples:
  build-locally.py                            the CPU configuration
  build-locally.py --all                      every configuration of this platform
  build-locally.py cuda129 --framework jax    one cell
  build-locally.py --filter aarch64 --docker  another platform, in conda-forge's image
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="build-locally.py",
        description="Build and test the conda packages, and add them to a local channel.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    what = parser.add_argument_group("what to build").add_argument
    what("configs", nargs="*", metavar="CONFIG", help="a name from --list (default: cpu)")
    what("--all", action="store_true", help="every configuration of this platform")
    what("--filter", metavar="GLOB", help="the configurations with this in their name")
    what("--framework", metavar="NAME", help="only this framework's cell of each configuration")
    what("--release", action="store_true", help="the recipe's release, in place of the checkout")
    what("--list", action="store_true", help="build nothing, and list the configurations")

    how = parser.add_argument_group("how")
    tool = how.add_mutually_exclusive_group().add_argument
    tool("--builder", choices=list(builders.CONDA_BUILDERS), help="default: conda-build")
    tool("--docker", action="store_true", help="hand over to conda-smithy's Docker scripts")
    how.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=ROOT / "build_artifacts",
        help="the channel, with the logs in logs/ (default: build_artifacts)",
    )
    how.add_argument(
        "--timeout",
        metavar="MINUTES",
        type=_minutes,
        default=180,
        help="for each configuration (default: %(default)s)",
    )
    how.add_argument("-v", "--verbose", action="store_true", help="show the builder's output")
    return parser


def _minutes(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _select(options: argparse.Namespace) -> list[Config]:
    known = configs.read_all(ROOT)
    native = [config for config in known if config.native]
    if options.configs and options.all:
        raise BuildError("name configurations or pass --all, but not both")
    if options.configs:
        named = {configs.named(known, name) for name in options.configs}
        chosen = [config for config in known if config in named]
    elif not options.all and (options.list or (options.docker and options.filter)):
        chosen = known
    elif not native:
        raise BuildError(
            f"there is no configuration for {configs.native_platform()}: "
            "name one from --list, and pass --docker"
        )
    else:
        chosen = native if options.all or options.filter else native[:1]
    if options.filter:
        chosen = configs.matching(chosen, options.filter)

    for config in chosen:
        if options.framework not in (None, *config.frameworks):
            choices = ", ".join(config.frameworks)
            raise BuildError(f"there is no framework {options.framework!r}: choose from {choices}")
        if not (config.native or options.docker or options.list):
            raise BuildError(
                f"{config.name} cannot be built and tested on {configs.native_platform()}: "
                f"use a {config.platform} machine, or --docker with emulation"
            )
    return chosen


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]  # noqa: B905
    for row in rows:
        print("  ".join(cell.ljust(widths[i]) for i, cell in enumerate(row)).rstrip())


def _list(chosen: Sequence[Config]) -> None:
    if not sys.stdout.isatty():
        print(*(config.name for config in chosen), sep="\n")
        return
    rows = [
        [c.name, c.short_name if c.native else "", c.cuda or "", ", ".join(c.frameworks)]
        for c in chosen
    ]
    _print_table([["configuration", "short name", "CUDA", "frameworks"], *rows])


def _summarise(packages: Sequence[Path], output: Path, framework: str | None) -> None:
    print()
    rows = sorted({tuple(channel.describe(package)) for package in packages})
    _print_table([["package", "version", "build", "platform", "size"], *rows])
    print(f"\nInstall with:\n  {channel.install_command(output, framework)}", flush=True)


def _build(chosen: Sequence[Config], options: argparse.Namespace) -> None:
    if options.release:
        print(f"Building release {checkout.recorded_release(ROOT)}", flush=True)
    if options.docker:
        builders.require_docker()
    workspace = Workspace(ROOT)
    output = options.output.resolve()
    published: list[Path] = []
    with workspace.locked():
        source = workspace.scratch / "source"
        checkout.snapshot(ROOT, source)
        request = builders.BuildRequest(workspace, source, options.release, options.framework)
        try:
            for config in chosen:
                runner = Runner(
                    config.short_name if config.native else config.name,
                    output / "logs" / f"{config.name}.log",
                    timeout=options.timeout,
                    verbose=options.verbose,
                )
                runner.announce(f"logging to {runner.log}")
                if options.docker:
                    tested = builders.build_with_docker(request, config, runner)
                else:
                    builder = options.builder or "conda-build"
                    tested = builders.build_with_conda(builder, request, config, runner)
                published += channel.publish(tested, output, workspace, runner)
                runner.announce(f"{len(tested)} packages in {minutes(runner.elapsed)}")
        finally:
            # After a failure too: the configurations before it are in the channel.
            if published:
                _summarise(published, output, options.framework)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    # The builder is in a session of its own, so this process must survive the signal to stop it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        chosen = _select(options)
        if options.list:
            _list(chosen)
        else:
            _build(chosen, options)
    except (BuildError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
