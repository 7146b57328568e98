"""Elastic training's own collectives, which are negotiated along with the program's."""

from collections.abc import Callable
from typing import Any

from commlib.communicator import Communicator
from commlib.training.elastic import frameworks
from commlib.training.operation import T
from commlib.training.process_sets import global_process_set
from commlib.training.signatures import Signature


def run_collective(name: str, body: Callable[[Communicator], T], **agreed: Any) -> T:
    """Run `body` once all ranks have called this with the same `agreed` values."""
    frameworks.drain()
    signature = Signature(name, 0, name, "cpu", tuple(agreed.items()), ())
    return global_process_set.negotiator().submit(signature, body).wait()
