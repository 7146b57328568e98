"""The flags that make a job of `commlib run` elastic."""

import argparse

from commlib.cli.values import count, positive_seconds, whole_number
from commlib.runtime.job import ElasticOptions
from commlib.runtime.scaling import DEFAULT_COOLDOWN, DEFAULT_TIMEOUT


def add_flags(parser: argparse.ArgumentParser) -> None:
    about = "With --min-np, --max-np or a discovery script, ranks may come and go."
    add = parser.add_argument_group("elastic jobs", about).add_argument
    add(
        "--min-np",
        "--min-num-proc",
        type=count,
        metavar="N",
        help="with fewer ranks the job waits (default: as -n)",
    )
    add("--max-np", "--max-num-proc", type=count, metavar="N", help="the most ranks to run")
    add(
        "--host-discovery-script",
        metavar="SCRIPT",
        help="it is run every second, and prints the hosts as a hostfile has them",
    )
    add(
        "--slots-per-host",
        "--slots",
        type=count,
        metavar="N",
        help="for hosts that the script gives no count",
    )
    add(
        "--elastic-timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help=f"how long the job waits for enough ranks (default: {DEFAULT_TIMEOUT:g})",
    )
    add("--reset-limit", type=whole_number, metavar="N", help="how often the ranks may change")
    add(
        "--blacklist-cooldown-range",
        "--cooldown-range",
        dest="cooldown_range",
        nargs=2,
        type=positive_seconds,
        metavar=("FIRST", "LONGEST"),
        help="the seconds of a failing host's cooldown (default: {:g} {:g})".format(
            *DEFAULT_COOLDOWN
        ),
    )


def options(arguments: argparse.Namespace) -> ElasticOptions:
    return ElasticOptions(
        min_np=arguments.min_np,
        max_np=arguments.max_np,
        host_discovery_script=arguments.host_discovery_script,
        slots_per_host=arguments.slots_per_host,
        elastic_timeout=arguments.elastic_timeout,
        reset_limit=arguments.reset_limit,
        cooldown_range=arguments.cooldown_range,
    )
