"""What would protect each path of a job, and the keys that it would use."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields

from commlib import protection
from commlib.doctor.checks.advice import failed
from commlib.doctor.facts import HostsFacts, KeyFileFacts, SecurityFacts, UcxPlugin
from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure
from commlib.settings import Settings, variable_name

_RENDEZVOUS = f"{protection.TLS}; or {protection.THROUGH_LIBRARY}"
_GUESSABLE = "short enough to be guessed from a capture of the network"
# The others would not work in the doctor's job, or must not reach a probe.
_FOR_HOSTS = ("transport", "interface", "ports", "encryption", "ssh_command")


def valid_settings() -> Settings:
    """Return the environment's settings. A bad one is reported elsewhere, and left out here."""
    values = {}
    for setting in fields(Settings):
        given = os.environ.get(variable_name(setting.name))
        if given and (value := setting.metadata["rule"].parse(given)) is not None:
            values[setting.name] = value
    return Settings(**values)


def variables_for_hosts() -> dict[str, str]:
    return {name: os.environ[name] for name in map(variable_name, _FOR_HOSTS) if name in os.environ}


def check_security(
    facts: SecurityFacts | ProbeFailure, ucx: UcxPlugin | ProbeFailure, settings: Settings
) -> Iterator[Finding]:
    if isinstance(facts, ProbeFailure):
        yield failed("security.key_file", facts, "see whether the home folder can be read")
        return
    yield Finding("security.openssl", Status.OK, facts.openssl, data={"version": facts.openssl})
    yield _check_key_file("security.key_file", facts.key_file, settings)
    if settings.secret is not None:
        yield _check_secret(settings.secret)
    has_port = isinstance(ucx, UcxPlugin) and not ucx.problem and ucx.facts and ucx.facts.chosen
    uses_ucx = settings.transport == "ucx" or (settings.transport == "auto" and bool(has_port))
    for each in _paths(facts, settings, uses_ucx):
        yield _check_path("security.path", each)


def check_hosts(
    hosts: Sequence[str], result: HostsFacts | ProbeFailure, settings: Settings
) -> Iterator[Finding]:
    if isinstance(result, ProbeFailure):
        yield failed("hosts.job", result, "make `commlib run -H HOSTS` work: see docs/launcher.md")
        return
    by_host = dict(zip(hosts, result.hosts, strict=True))
    details = [f"{host}: {facts.openssl}" for host, facts in by_host.items()]
    summary = "a rank on each host has reached the others"
    yield Finding("hosts.job", Status.OK, summary, details=details, data={"hosts": list(hosts)})
    holders = defaultdict[protection.Protection, list[str]](list)
    for host, facts in by_host.items():
        if facts.key_file.fingerprint is None:
            yield _check_key_file("hosts.key_file", facts.key_file, settings, f"on {host}, ")
        for each in _paths(facts, settings, "ucx" in (facts.transport or "")):
            holders[each].append(host)
    yield from _compare_keys({host: facts.key_file for host, facts in by_host.items()}, settings)
    for each, names in holders.items():
        yield _check_path("hosts.path", each, names if len(names) < len(hosts) else ())


def _paths(facts: SecurityFacts, settings: Settings, uses_ucx: bool) -> list[protection.Protection]:
    nccl = None if facts.nccl is None else (facts.is_nccl_encrypted, facts.nccl)
    return protection.describe(settings, _RENDEZVOUS, uses_ucx=uses_ucx, nccl=nccl)


def _check_path(check: str, path: protection.Protection, only_on: Sequence[str] = ()) -> Finding:
    return Finding(
        check,
        Status.OK if path.is_protected else Status.NOTE,
        str(path),
        details=[f"on {', '.join(only_on)}"] if only_on else [],
        data={"path": path.path, "protected": path.is_protected},
    )


def _check_key_file(check: str, key: KeyFileFacts, settings: Settings, where: str = "") -> Finding:
    fix = None
    if key.problem:
        status, summary, fix = Status.WARNING, key.problem, "repair it, or set COMMLIB_SECRET"
    elif key.fingerprint is None:
        status, summary = Status.WARNING, f"the key in {key.path} is {_GUESSABLE}"
        fix = "delete it, and a new one will be made"
    else:
        status, summary = (
            Status.OK,
            f"the key file {key.path} has the fingerprint {key.fingerprint}",
        )
    if settings.secret is not None:
        status, summary, fix = Status.NOTE, f"{summary} (COMMLIB_SECRET takes its place)", None
    return Finding(check, status, where + summary, fix=fix, data=asdict(key))


def _check_secret(secret: str) -> Finding:
    if len(secret) >= protection.SHORTEST_SAFE_SECRET:
        return Finding(
            "security.secret", Status.OK, "COMMLIB_SECRET is long enough, if it is random"
        )
    fix = "give every rank one value from `openssl rand -hex 32`"
    return Finding("security.secret", Status.WARNING, f"COMMLIB_SECRET is {_GUESSABLE}", fix=fix)


def _compare_keys(files: dict[str, KeyFileFacts], settings: Settings) -> Iterator[Finding]:
    holders = defaultdict[str, list[str]](list)
    for host, key in files.items():
        if key.fingerprint is not None:
            holders[key.fingerprint].append(host)
    groups = sorted(holders.values(), key=len, reverse=True)
    data = {"groups": groups}
    if len(groups) == 1 and len(groups[0]) == len(files):
        yield Finding("hosts.keys", Status.OK, "all hosts have the same key file", data=data)
    if len(groups) < 2:
        return
    source, others = groups[0][0], [host for group in groups[1:] for host in group]
    copies = (
        shlex.join(["scp", "-3p", f"{source}:{files[source].path}", f"{host}:{files[host].path}"])
        for host in others
    )
    is_used = settings.secret is None
    yield Finding(
        "hosts.keys",
        Status.WARNING if is_used else Status.NOTE,
        "the hosts' key files differ, so torchrun and ranks started by hand need COMMLIB_SECRET",
        details=[f"{key}: {', '.join(hosts)}" for key, hosts in holders.items()],
        fix=" && ".join(copies) if is_used else None,
        data=data,
    )
