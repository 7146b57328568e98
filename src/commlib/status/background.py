"""Messages that run beside a program, and so say nothing about where it waits."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commlib.status.record import CommRecord

JAX_RELAY = "JAX's coordination service"
"""The name of a group in which every rank of a sharded JAX job always has a receive pending."""


def without_background(comms: "list[CommRecord]") -> "list[CommRecord]":
    """Return the records of communicators, with only the collectives of such a group."""
    return [
        {**comm, "calls": [call for call in comm["calls"] if call["number"] is not None]}
        if comm.get("name") == JAX_RELAY
        else comm
        for comm in comms
    ]
