"""Makes releases, and keeps the recipe up with them: see docs/maintaining.md."""

import argparse
import sys
from pathlib import Path

from . import channels, packages
from .attach import attach
from .bump import bump
from .exit_status import exit_status_of
from .plan import plan
from .pull_request import propose
from .release import release


def _bump(args: argparse.Namespace) -> None:
    message = bump(args.repository, args.url)
    print(message or "Up to date: nothing changed.")
    if message and args.pull_request:
        print(propose(message))


def _release(args: argparse.Namespace) -> None:
    options = [f"--framework={args.framework}"] if args.framework else []
    options += ["--", *args.configs] if args.configs else ["--all"]
    release(channels.named(args.channel), args.branch, options)


def _publish(args: argparse.Namespace) -> None:
    channel = channels.named(args.channel)
    found = packages.find(args.folder)
    channel.check()
    channels.publish(found, channel)


def _folder(text: str) -> Path:
    # Path("") is the current folder, which an unset variable should not publish.
    if not text:
        raise argparse.ArgumentTypeError("name the folder that holds the packages")
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    commands = parser.add_subparsers(required=True)
    to_channel = argparse.ArgumentParser(add_help=False)
    to_channel.add_argument("--channel", required=True, help="a folder, or anaconda:OWNER[/LABEL]")

    command = commands.add_parser("bump", help="record the newest release and pins in the recipe")
    command.set_defaults(action=_bump)
    command.add_argument("--repository", help="where the tags are (default: origin, or this one)")
    command.add_argument("--url", help="a new release's tarball, with {version} in it")
    command.add_argument("--pull-request", action="store_true", help="propose it on GitHub")

    command = commands.add_parser("release", parents=[to_channel], help="build, tag and publish")
    command.set_defaults(action=_release)
    command.add_argument("configs", nargs="*", metavar="CONFIG", help="default: all native ones")
    command.add_argument("--framework", help="build the cells of this framework only")
    command.add_argument("--branch", default="main", help="the branch that must hold the commit")

    command = commands.add_parser("publish", parents=[to_channel], help="publish built packages")
    command.set_defaults(action=_publish)
    command.add_argument("folder", type=_folder, help="what build-locally.py wrote")

    command = commands.add_parser("attach", help="attach wheels to a tag's release on GitHub")
    command.set_defaults(action=lambda args: attach(args.tag, args.folder))
    command.add_argument("tag", help="such as v1.2.3")
    command.add_argument("folder", type=_folder, help="what `make wheels` wrote")

    command = commands.add_parser("plan", help="print what the workflows build")
    command.set_defaults(action=lambda args: print(plan(args.base)))
    command.add_argument("--base", default="", help="the commit that this one is compared with")
    return parser


def main() -> int:
    args = _parser().parse_args()
    return exit_status_of(lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
