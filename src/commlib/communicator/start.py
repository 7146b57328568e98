"""Joining a job."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from commlib import _core, protection
from commlib._util import log
from commlib.communicator import nccl, tuning
from commlib.communicator.backends.interface import BackendConfig
from commlib.communicator.backends.loading import prepare
from commlib.communicator.group import Communicator, DispatchingCommunicator
from commlib.communicator.privacy import spans_hosts, uses_ucx
from commlib.rendezvous import Rendezvous, elastic, from_mpi, is_one_of_several, join
from commlib.rendezvous.external import ExternalRendezvous
from commlib.settings import (
    Backend,
    Encryption,
    Kernel,
    LogLevel,
    Settings,
    Transport,
    ZeroCopy,
    misspelt_variables,
)


def init(
    *,
    mpi: Any = None,
    timeout: float | None = None,
    stall_warning: float | None = None,
    heartbeat_timeout: float | None = None,
    transport: Transport | None = None,
    backend: Backend | None = None,
    interface: str | list[str] | tuple[str, ...] | None = None,
    ports: str | range | None = None,
    streams: int | None = None,
    secret: str | None = None,
    host_id: str | None = None,
    kernel: Kernel | None = None,
    zero_copy: ZeroCopy | None = None,
    encryption: Encryption | None = None,
    log_level: LogLevel | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> Communicator:
    """Connect to the other ranks of this job. Outside a job, make a group of one.

    All ranks call it. A setting that is None comes from its COMMLIB_* variable, or else has its
    default. docs/settings.md describes each in full.

    Args:
        mpi: An mpi4py communicator whose processes are the ranks, however they were started.
        timeout: Seconds that `init` or a call waits for other ranks; 1800 by default. Only if it
            is given here does it limit how long a receive waits for a message.
        stall_warning: Seconds after which a wait logs the missing ranks; 60 by default.
        heartbeat_timeout: Seconds after which an unresponsive rank counts as lost; 60 by default.
        transport: How data moves: "auto", "shm", "tcp" or "ucx".
        backend: Which library runs the collectives: "auto" (commlib), "mpi" or "torch".
        interface: The interfaces or subnets on which other hosts may reach this rank.
        ports: The TCP ports on which commlib may listen, as "FIRST-LAST" or a range.
        streams: How many TCP connections carry a large message to one peer, from 1 to 16.
        secret: The shared secret with which the ranks authenticate each other.
        host_id: Ranks with different values never share memory.
        kernel: The vector instructions for reductions: "auto", "avx512", "avx2", "neon" or
            "portable".
        zero_copy: "auto" lets the ranks of a host use each other's arrays directly; "off" stages
            all data.
        encryption: "auto" encrypts what leaves the host; "off" sends tensors in clear, for a
            trusted network. All ranks need the same.
        log_level: The level of the "commlib" logger: "error", "warning", "info" or "debug".
        tuning: The path of a file that `commlib bench tune` wrote.

    Returns:
        A new communicator of all ranks.

    Raises:
        ValueError: A setting, a variable or the tuning file is invalid.
        MismatchError: The ranks differ in their version, or in a setting that they must share.
        CommTimeoutError: Some ranks did not call `init` in time.
        CommError: A rank failed during start-up, or the ranks cannot reach each other.
    """
    settings = Settings.load(**{name: value for name, value in locals().items() if name != "mpi"})
    log.set_level(settings.log_level)
    for variable, meant in misspelt_variables().items():
        warnings.warn(f"{variable} has no effect: did you mean {meant}?", stacklevel=2)
    _refuse_in_spawned_child()
    mpi = prepare(settings.backend, mpi)
    connect_to = partial(connect, settings=settings, idle_receives=timeout is None)
    if mpi is None and (driver := elastic.connection()) is not None:
        return driver.join(settings, connect_to)
    return connect_to(join(settings) if mpi is None else from_mpi(mpi, settings))


def connect(
    rendezvous: Rendezvous,
    settings: Settings,
    thresholds: Mapping[str, int] | None = None,
    idle_receives: bool = False,
) -> Communicator:
    """Make a communicator of the ranks of `rendezvous`, and close the rendezvous.

    With `idle_receives`, the timeout does not limit a receive's wait for its message to begin.
    """
    log.set_level(settings.log_level)
    with rendezvous:
        # Only now, so that the others hear at once of a rank that cannot read its file.
        if thresholds is None:
            thresholds = tuning.read(settings.tuning) if settings.tuning else {}
        handle = _core.create(
            rank=rendezvous.rank,
            size=rendezvous.size,
            allgather=rendezvous.allgather,
            secret=rendezvous.secret,
            address=rendezvous.address,
            transport=settings.transport,
            kernel=settings.kernel,
            host_id=settings.host_id or "",
            timeout=settings.timeout,
            stall_warning=settings.stall_warning,
            heartbeat_timeout=settings.heartbeat_timeout,
            first_port=settings.ports[0] if settings.ports else 0,
            last_port=settings.ports[-1] if settings.ports else 0,
            streams=settings.streams or 0,
            thresholds=tuning.as_text(thresholds),
            zero_copy=settings.zero_copy,
            encryption=settings.encryption,
            idle_receives=idle_receives,
        )
    kind = Communicator if settings.backend == "auto" else DispatchingCommunicator
    config = BackendConfig(
        settings.backend, rendezvous.address, settings.timeout, settings.encryption != "off"
    )
    comm = kind(handle, config, settings.zero_copy != "off")
    if spans_hosts(comm):
        nccl.suggest_network(rendezvous.address, settings.streams)
    if comm.rank == 0 and comm.size > 1 and log.logger.isEnabledFor(logging.INFO):
        log.for_rank(0).info("%s", _protection(comm, rendezvous, settings))
    return comm


def _protection(comm: Communicator, rendezvous: Rendezvous, settings: Settings) -> str:
    if not spans_hosts(comm):
        return "all ranks are on this host, so no tensor or object leaves it"
    is_external = isinstance(rendezvous, ExternalRendezvous)
    paths = protection.describe(
        settings,
        protection.THROUGH_LIBRARY if is_external else protection.TLS,
        uses_ucx=uses_ucx(comm),
        nccl=nccl.network(settings.encryption),
    )
    return "\n  ".join(["what protects each path between hosts:", *map(str, paths)])


def _refuse_in_spawned_child() -> None:
    """A child that imports a rank's script again would join the job as that same rank."""
    multiprocessing = sys.modules.get("multiprocessing")
    importing = multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", False)
    if importing and is_one_of_several():
        raise RuntimeError(
            "commlib.init() ran again while multiprocessing imported the script in a child "
            'process: call it under `if __name__ == "__main__":`'
        )
