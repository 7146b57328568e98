"""The transports: shared memory, TCP and UCX."""

from collections.abc import Iterator

from commlib.doctor.checks import advice
from commlib.doctor.facts import UcxPlugin
from commlib.doctor.findings import Finding, Status
from commlib.doctor.host import HostFacts
from commlib.doctor.runner import ProbeFailure

_BUILT_IN = {"shm": "shared memory", "tcp": "TCP"}


def usable_transports(ucx: UcxPlugin | ProbeFailure) -> list[str]:
    return [*_BUILT_IN] if isinstance(ucx, ProbeFailure) or ucx.problem else [*_BUILT_IN, "ucx"]


def check_transports(ucx: UcxPlugin | ProbeFailure, host: HostFacts) -> Iterator[Finding]:
    for name, title in _BUILT_IN.items():
        yield Finding(f"transports.{name}", Status.OK, f"{title} is built in")
    yield _check_ucx(ucx, host)


def _check_ucx(plugin: UcxPlugin | ProbeFailure, host: HostFacts) -> Finding:
    check, repair = "transports.ucx", advice.how_to_repair_plugin("ucx")
    if isinstance(plugin, ProbeFailure):
        return advice.failed(check, plugin, repair)
    facts, problem = plugin.facts, plugin.problem
    data = {"installed": plugin.installed, "problem": problem}
    if not plugin.installed:
        summary = "this build has no UCX plugin"
        if host.rdma_devices:
            summary += ", so it uses TCP between hosts in place of RDMA"
            return Finding(
                check, Status.WARNING, summary, fix=advice.how_to_install_plugin("ucx"), data=data
            )
        return Finding(check, Status.NOTE, summary, data=data)
    if facts is None:
        summary = f"the UCX plugin does not load: {problem}"
        return Finding(check, Status.ERROR, summary, fix=repair, data=data)
    summary = f"UCX {facts.ucx} (built with {facts.ucx_built})"
    data |= {"version": facts.ucx, "built": facts.ucx_built}
    if problem:
        summary += f" cannot work: {problem}"
        return Finding(check, Status.ERROR, summary, fix=repair, data=data)
    return Finding(check, Status.OK, summary, data=data)
