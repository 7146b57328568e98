"""A job's state in words."""

from collections import defaultdict
from collections.abc import Iterator

from commlib._util.text import counted, name_ranks
from commlib.status.jobs import JobStatus, RankStatus, running
from commlib.status.record import CallRecord, CommRecord, title

_MOST_CALLS = 2
_MOST_GROUPS = 8
_MOST_HOSTS = 3
_ABSENCES = {
    "not answering": "not answering: frozen, or cut off",
    "lost": "lost: it died, or was silent for too long",
    "left": "has left the job",
}


def describe(job: JobStatus, *, calls: bool = False) -> Iterator[str]:
    """Yield a row for each set of ranks that do the same. With `calls`, each rank's last ones."""
    hosts = len({rank["host"] for rank in job["ranks"]})
    extent = f": {job['size']} ranks on {counted(hosts, 'host')}" if job["size"] else ""
    yield f"job {job['job']}{extent}"

    alike: dict[str, list[RankStatus]] = defaultdict(list)
    for rank in job["ranks"]:
        alike[_activity(rank)].append(rank)
    rows = [
        (_who(ranks), _place(ranks), activity + _duration(ranks))
        for activity, ranks in alike.items()
    ]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    for who, where, what in rows:
        yield f"  {who:{widths[0]}}  {where:{widths[1]}}  {what}"
    yield from _named_groups(job)

    if calls:
        for rank in job["ranks"]:
            yield from _history(rank)
    if job["error"]:
        yield f"This is not the whole picture: {job['error']}."
    elif job["deadlock"]:
        yield f"Nobody can go on, if this lasts: {_cycle(job['waiting_for'])}."
    elif job["waiting_for"]:
        yield f"Waiting for {_who([r for r in job['ranks'] if r['rank'] in job['waiting_for']])}."
    elif all(any(map(running, rank["communicators"])) for rank in job["ranks"]):
        yield "Every rank has made its call. If this lasts, a link between two is slow or cut."
    else:
        yield "No rank is waiting for another."


def _who(ranks: list[RankStatus]) -> str:
    """Name ranks as the job does. Add the program's numbers if they differ, as after a shrink."""
    numbers = [rank["rank"] for rank in ranks]
    shown = [number for rank in ranks if (number := _global_rank(rank)) is not None]
    differs = len(shown) == len(numbers) and shown != numbers
    return name_ranks(numbers) + (f" (global {name_ranks(shown)})" if differs else "")


def _global_rank(rank: RankStatus) -> int | None:
    latest_first = (comm.get("global_rank") for comm in reversed(rank["communicators"]))
    return next((number for number in latest_first if number is not None), None)


def _named_groups(job: JobStatus) -> Iterator[str]:
    """Yield a line for each group that has a name, and first for those in which a rank waits."""
    waits: dict[str, set[int]] = defaultdict(set)
    for wait in job["waits"]:
        waits[wait["communicator"]].update(wait["waiting_for"])
    groups = [group for group in job["groups"] if group["name"]]
    groups.sort(key=lambda group: group["communicator"] not in waits)
    for group in groups[:_MOST_GROUPS]:
        is_whole = len(group["ranks"]) == group["size"]
        who = name_ranks(group["ranks"]) if is_whole else f"{group['size']} ranks"
        awaited = waits.get(group["communicator"])
        state = f", waiting for {name_ranks(awaited)}" if awaited else ""
        yield f"  group {group['name']}: {who}{state}"
    if len(groups) > _MOST_GROUPS:
        yield "  and more groups"


def _cycle(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'wait for each other' if ranks[1:] else 'waits for itself'}"


def _current(rank: RankStatus) -> list[tuple[CallRecord, CommRecord]]:
    """Return the calls that run, the oldest first; else the one that broke it, or the last."""
    comms = rank["communicators"]
    if calls := [(call, comm) for comm in comms for call in running(comm)]:
        return sorted(calls, key=lambda each: -each[0]["milliseconds"])
    calls = [(call, comm) for comm in comms for call in reversed(comm["calls"])]
    calls.sort(key=lambda each: (each[0]["state"] != "failed", each[0]["milliseconds"]))
    return calls[:1]


def _activity(rank: RankStatus) -> str:
    if rank["state"] in _ABSENCES:
        return _ABSENCES[rank["state"]]
    names = [title(call) + _group(comm) for call, comm in _current(rank)]
    if rank["state"] == "broken":
        return f"broken in {names[0]}"
    if rank["state"] == "outside commlib":
        return f"outside commlib since {names[0]}" if names else "outside commlib"
    more = f" and {len(names) - _MOST_CALLS} more" if len(names) > _MOST_CALLS else ""
    return f"in {' and '.join(names[:_MOST_CALLS])}{more}"


def _group(comm: CommRecord) -> str:
    if not comm["split"]:
        return ""
    if name := comm.get("name"):
        return f" of group {name}"
    members = comm["members"]
    return f" with {name_ranks(members)}" if members else f" in a group of {comm['size']}"


def _duration(ranks: list[RankStatus]) -> str:
    times = [call["milliseconds"] for rank in ranks for call, _ in _current(rank)[:1]]
    return f", for {_seconds(max(times))}" if times else ""


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.1f} s"


def _place(ranks: list[RankStatus]) -> str:
    hosts = list(dict.fromkeys(rank["host"] or "this host" for rank in ranks))
    if len(ranks) == 1 and ranks[0]["pid"]:
        return f"{hosts[0]} (pid {ranks[0]['pid']})"
    return ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"


def _history(rank: RankStatus) -> Iterator[str]:
    for comm in rank["communicators"]:
        yield f"rank {rank['rank']}{_group(comm)}:"
        for call in comm["calls"]:
            yield f"  {_seconds(call['milliseconds']):>9} ago  {call['state']:7}  {title(call)}"
