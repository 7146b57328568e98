"""The state of a running job: what each rank is doing, and which ranks the others wait for."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Literal, TypedDict

from commlib.errors import CommError
from commlib.status import protocol
from commlib.status.record import CallRecord, CommRecord, last_collective

State = Literal["in a call", "outside commlib", "broken", "not answering", "lost", "left"]
# By a communicator's id, each rank's record of it.
_Groups = dict[str, dict[int, CommRecord]]


class RankStatus(TypedDict):
    rank: int
    host: str | None
    pid: int | None
    state: State
    communicators: list[CommRecord]


class Wait(TypedDict):
    ranks: list[int]
    call: str
    number: int | None
    communicator: str
    group: str | None
    """The communicator's name, if it has one."""
    waiting_for: list[int]
    """Empty while a collective that all have entered moves its data."""


class GroupStatus(TypedDict):
    communicator: str
    name: str | None
    size: int
    ranks: list[int]
    """Of a group of over 240, only those that have reported it."""


class JobStatus(TypedDict):
    job: str
    size: int | None
    """None if no rank of this host answers. `ranks` then lists only those."""
    ranks: list[RankStatus]
    groups: list[GroupStatus]
    waits: list[Wait]
    waiting_for: list[int]
    """The ranks at the end of every chain of waits, or those that wait for each other."""
    deadlock: bool
    error: str | None


def query_jobs(jobs: Mapping[str, list[int]], depth: int, timeout: float) -> list[JobStatus]:
    """Ask jobs, given with their ranks on this host, for `depth` calls that have finished.

    They are asked side by side, because each frozen rank costs the whole timeout.
    """
    futures: dict[str, Future[JobStatus | None]] = {job: Future() for job in jobs}

    def ask(job: str) -> None:
        try:
            futures[job].set_result(_job_status(job, jobs[job], depth, timeout))
        except Exception as error:
            futures[job].set_exception(error)

    for job in jobs:
        # An executor's threads would keep Ctrl-C waiting.
        threading.Thread(target=ask, args=(job,), daemon=True).start()
    return [found for future in futures.values() if (found := future.result())]


def _job_status(job: str, local: list[int], depth: int, timeout: float) -> JobStatus | None:
    """Ask `job` through its ranks on this host, `local`. None means that it has ended."""
    error = None
    try:
        answer = protocol.ask(job, local, depth, timeout)
    except CommError as refusal:
        answer, error = protocol.Answer(), str(refusal)
    if answer is None:
        return None

    ranks: list[RankStatus] = []
    for rank, member in enumerate(answer.members):
        comms = answer.reports.get(rank)
        state = member["fate"] or ("not answering" if comms is None else _state(comms))
        ranks.append(_rank(rank, member["host"], member["pid"], state, comms or []))
    if not ranks:
        ranks = [_rank(rank, None, None, "not answering", []) for rank in local]
        error = error or "none of its ranks on this host answers: if it has other hosts, ask there"
    elif answer.is_excluded:
        error = "the job has excluded its ranks on this host: ask on another host"

    groups = _by_communicator(answer.reports)
    waits = list(_waits(groups, {rank["rank"] for rank in ranks if rank["state"] == "left"}))
    blockers, deadlock = _blockers(waits)
    return {
        "job": job,
        "size": len(answer.members) or None,
        "ranks": ranks,
        "groups": list(_subgroups(groups)),
        "waits": waits,
        "waiting_for": blockers,
        "deadlock": deadlock,
        "error": error,
    }


def running(comm: CommRecord) -> list[CallRecord]:
    return [call for call in comm["calls"] if call["state"] == "running"]


def _rank(
    rank: int, host: str | None, pid: int | None, state: State, comms: list[CommRecord]
) -> RankStatus:
    return {"rank": rank, "host": host, "pid": pid, "state": state, "communicators": comms}


def _state(comms: list[CommRecord]) -> State:
    states = {call["state"] for comm in comms for call in comm["calls"]}
    if "running" in states:
        return "in a call"
    return "broken" if "failed" in states else "outside commlib"


def _by_communicator(reports: Mapping[int, list[CommRecord]]) -> _Groups:
    groups: _Groups = defaultdict(dict)
    for rank, comms in sorted(reports.items()):
        for comm in comms:
            groups[comm["id"]][rank] = comm
    return groups


def _members(group: Mapping[int, CommRecord]) -> list[int]:
    some = next(iter(group.values()))
    return (some["members"] or list(group)) if some["split"] else list(range(some["size"]))


def _subgroups(groups: _Groups) -> Iterator[GroupStatus]:
    for key, group in groups.items():
        if (some := next(iter(group.values())))["split"]:
            name, ranks = some.get("name"), _members(group)
            yield {"communicator": key, "name": name, "size": some["size"], "ranks": ranks}


def _waits(groups: _Groups, left: set[int]) -> Iterator[Wait]:
    for key, group in groups.items():
        reached = {
            rank: last["number"] or 0
            for rank, comm in group.items()
            if (last := last_collective(comm))
        }
        members = _members(group)
        calls: dict[tuple[int | None, str], dict[int, CallRecord]] = defaultdict(dict)
        for rank, comm in group.items():
            for call in running(comm):
                calls[call["number"], call["call"]][rank] = call
        for (number, text), callers in calls.items():
            behind = [] if number is None else [m for m in members if reached.get(m, -1) < number]
            # Of a collective, `awaited` is as a rule only the neighbour who passes the data on.
            awaited = {call["awaited"] for call in callers.values()}
            if number is None and None in awaited:  # a receive from any source
                unmatched = [rank for rank, call in callers.items() if call["awaited"] is None]
                awaited.update(m for m in members if [m] != unmatched and m not in left)
            if not behind:
                behind = [
                    m for m in awaited if m is not None and (number is None or m not in group)
                ]
            yield {
                "ranks": list(callers),
                "call": text,
                "number": number,
                "communicator": key,
                "group": next(iter(group.values())).get("name"),
                "waiting_for": sorted(behind),
            }


def _blockers(waits: list[Wait]) -> tuple[list[int], bool]:
    """Return the ranks at the ends of the chains of waits; else the ranks in a cycle, and True."""
    edges: dict[int, set[int]] = defaultdict(set)
    for wait in waits:
        for rank in wait["ranks"]:
            edges[rank].update(wait["waiting_for"])
    awaited = {rank for ranks in edges.values() for rank in ranks}
    if ends := [rank for rank in awaited if not edges.get(rank)]:
        return sorted(ends), False
    while awaited != (fewer := {rank for each in awaited for rank in edges[each]}):
        awaited = fewer
    return sorted(awaited), bool(awaited)
