"""The options that every benchmark has: `--peer` and `--json`."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path


def parse_peers(texts: list[str], known: Collection[str]) -> dict[str, str]:
    """Return the environment of each peer that is given as NAME or NAME=ENV."""
    peers = {}
    for text in texts:
        name, _, location = text.partition("=")
        if name not in known and re.sub(r":\w+$", ":BACKEND", name) not in known:
            raise ValueError(f"unknown peer {name!r}: choose from {', '.join(known)}")
        if name in peers:
            raise ValueError(f"the peer {name!r} is given twice")
        peers[name] = os.path.expanduser(location) or sys.executable
    return peers


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        metavar="FILE",
        help="also write every figure to FILE; with -, print that and no table",
    )


def add_sharing_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--share-gpus",
        action="store_true",
        default=None,
        help="run NCCL between more ranks than this host has GPUs, over loopback",
    )


def present(path: str | None, document: str, print_table: Callable[[], None]) -> None:
    if path == "-":
        sys.stdout.write(document)
        return
    print_table()
    if path:
        Path(path).write_text(document)
