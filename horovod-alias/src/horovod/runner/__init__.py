"""`horovod.run`: a function on several ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import commlib

__all__ = ["run"]

T = TypeVar("T")

_WITHOUT_EFFECT = frozenset({"disable_cache", "mpi_args", "use_gloo", "use_mpi"})


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    hosts: str | None = None,
    hostfile: str | None = None,
    np: int | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    host_discovery_script: str | None = None,
    slots: int | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    **options: Any,
) -> list[T]:
    """Call `func(*args, **kwargs)` on several ranks, as `commlib.run` does.

    Args:
        func, args, kwargs: The function and its arguments, which must be picklable.
        num_proc, np: The number of ranks. `np` is the older name.
        hosts, hostfile: Where they run, as "host1:2,host2:2" or in a file. By default, here.
        start_timeout: Seconds within which the ranks must start.
        ssh_port, ssh_identity_file: How ssh reaches the other hosts.
        network_interface, network_interfaces: The interfaces that the ranks may use.
        output_filename: A folder for each rank's output.
        verbose: Whether the ranks log at the level "info".
        min_num_proc, max_num_proc, min_np, max_np: The limits of an elastic job's size.
        host_discovery_script: A program that prints the hosts of an elastic job.
        slots: The ranks on each discovered host for which it prints no number.
        elastic_timeout: Seconds that an elastic job waits for enough hosts.
        reset_limit: How often its ranks may change.
        cooldown_range: The shortest and longest time for which a failed host is not used.
        **options: `disable_cache`, `mpi_args`, `use_gloo` and `use_mpi` have no effect.

    Returns:
        Each rank's result, in rank order.

    Raises:
        TypeError: Any other option is not None.
        ValueError: Both `hosts` and `hostfile` are given.
        RankError: A rank failed.
    """
    # Here, because every rank imports this package and none needs the launcher.
    from commlib.cli.run import default_start_timeout
    from commlib.launch import Ssh
    from commlib.runtime.hosts import read_hostfile

    for name, value in options.items():
        if value is not None and name not in _WITHOUT_EFFECT:
            raise TypeError(f"commlib's horovod.run does not support the argument {name!r}")
    if hosts is not None and hostfile is not None:
        raise ValueError("give hosts or hostfile, but not both")
    env = {"COMMLIB_LOG_LEVEL": "info"} if verbose else {}
    if names := network_interfaces or network_interface:
        env["COMMLIB_INTERFACE"] = names if isinstance(names, str) else ",".join(names)
    return commlib.run(
        func,
        num_proc if np is None else np,
        args=args,
        kwargs=kwargs,
        env=env,
        hosts=hosts if hostfile is None else read_hostfile(hostfile),
        ssh=Ssh(port=ssh_port, identity_file=ssh_identity_file),
        forward=["*"],
        output_folder=output_filename,
        start_timeout=start_timeout or default_start_timeout(),
        min_np=min_num_proc if min_np is None else min_np,
        max_np=max_num_proc if max_np is None else max_np,
        host_discovery_script=host_discovery_script,
        slots_per_host=slots,
        elastic_timeout=elastic_timeout,
        reset_limit=reset_limit,
        cooldown_range=cooldown_range,
    )
