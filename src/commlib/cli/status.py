"""`commlib status`: say what the ranks of a running job are doing."""

import argparse
import json
import sys
from contextlib import suppress

from commlib.cli.values import positive_seconds

_ALL_CALLS = 2**32 - 1
_LONGEST_TIMEOUT = 86400


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "status",
        help="ask a running job what its ranks are doing",
        description="Ask your jobs that have a rank on this host what each of their ranks is "
        "doing, and which ranks they wait for. Exit with status 1 if there is no job to ask.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "job", nargs="?", default="", help="only the job whose name begins so (default: all)"
    )
    parser.add_argument("--calls", action="store_true", help="list each rank's last calls too")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=_timeout,
        default=3.0,
        metavar="SECONDS",
        help="how long to wait for a rank's answer (default: %(default)g)",
    )
    parser.set_defaults(handler=_status)


def _status(arguments: argparse.Namespace) -> int:
    from commlib.status.jobs import query_jobs
    from commlib.status.protocol import local_jobs
    from commlib.status.record import VERSION
    from commlib.status.report import describe

    try:
        here = local_jobs()
        wanted = {job: ranks for job, ranks in here.items() if job.startswith(arguments.job)}
        jobs = query_jobs(wanted, _ALL_CALLS if arguments.calls else 1, arguments.timeout)
    except OSError as error:
        print(f"commlib: cannot ask for jobs: {error}", file=sys.stderr)
        return 1

    # A reader such as `head` may have seen enough.
    with suppress(BrokenPipeError):
        if arguments.json:
            print(json.dumps({"version": VERSION, "jobs": jobs}, indent=2), flush=True)
        elif jobs:
            texts = ("\n".join(describe(job, calls=arguments.calls)) for job in jobs)
            print("\n\n".join(texts), flush=True)
    if not jobs:
        print(f"commlib: {_why_none(arguments.job, list(here))}", file=sys.stderr)
    return 0 if jobs else 1


def _why_none(wanted: str, here: list[str]) -> str:
    if wanted and here:
        return f"no job here is named {wanted!r}; yours are {', '.join(here)}"
    return (
        "no job of yours has a rank on this host. A job shows here once its ranks, "
        "two or more, have connected in init(). If they are elsewhere, ask on one of their hosts."
    )


def _timeout(text: str) -> float:
    return min(positive_seconds(text), _LONGEST_TIMEOUT)
