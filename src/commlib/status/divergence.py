"""Finds where the ranks of a failed job diverged, from their flight records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from commlib._util.text import name_ranks
from commlib.status.record import VERSION, CommRecord, FlightRecord, last_collective, title

# The first failure is printed next, and must stay in sight.
_MOST_COMMUNICATORS = 3
_MOST_ROWS = 8

_VERBS = {"running": "was in", "done": "finished", "refused": "was refused", "failed": "failed in"}


def divergence(records: Mapping[int, FlightRecord | None]) -> list[str]:
    """Describe how far each rank got in each communicator.

    Args:
        records: Each rank's `flight_record()`, by rank. Records that are None, or of another
            version, are skipped.

    Returns:
        Lines of text, for the last three communicators whose ranks did not all finish the same
        calls. It is empty if there are none.
    """
    groups: dict[tuple[str, str], dict[int, CommRecord]] = defaultdict(dict)
    for rank, record in sorted(records.items()):
        if record is not None and record["version"] == VERSION:
            for comm in record["communicators"]:
                if comm["size"] > 1:
                    groups[comm["job"], comm["id"]][rank] = comm
    # The records list old communicators first, and an old break may have been survived.
    descriptions = [lines for comms in groups.values() if (lines := list(_describe(comms)))]
    lines = [line for description in descriptions[-_MOST_COMMUNICATORS:] for line in description]
    if (more := len(descriptions) - _MOST_COMMUNICATORS) > 0:
        lines.append(f"{more} more communicators diverged" if more > 1 else "one more diverged")
    return lines


def _describe(comms: Mapping[int, CommRecord]) -> Iterator[str]:
    lasts = [call for comm in comms.values() if (call := last_collective(comm))]
    reached = {(call["number"] or 0) + (call["state"] == "done") for call in lasts}
    diverged = len(reached) > 1 or any(call["state"] != "done" for call in lasts)
    if not diverged and not any(map(_stuck_messages, comms.values())):
        return

    some = next(iter(comms.values()))
    group = f"group {name}" if (name := some.get("name")) else "the group"
    who = f"{group} of {name_ranks(comms)}" if some["split"] else "the ranks"
    rows: dict[str, list[int]] = defaultdict(list)
    for rank, comm in comms.items():
        rows[_position(comm)].append(rank)
    if not diverged:
        yield f"{who} stopped in a send or a receive:"
    else:
        where = f"collective #{min(reached)}" if min(reached) else "start-up"
        yield f"{who} {'diverged at' if len(rows) > 1 else 'stopped in'} {where}:"

    # The smallest groups are the likely cause, so they are always shown.
    shown = sorted(sorted(rows.items(), key=lambda row: len(row[1]))[:_MOST_ROWS], key=_ranks_of)
    width = max(len(name_ranks(ranks)) for _, ranks in shown)
    for position, ranks in shown:
        yield f"  {name_ranks(ranks):{width}}  {position}"
    if rest := set(comms).difference(*map(_ranks_of, shown)):
        yield f"  and {name_ranks(rest)} elsewhere"
    if (unknown := some["size"] - len(comms)) > 0:
        yield f"  {unknown} of the {some['size']} left no record"


def _ranks_of(row: tuple[str, list[int]]) -> list[int]:
    return row[1]


def _position(comm: CommRecord) -> str:
    last = last_collective(comm)
    parts = [f"{_VERBS[last['state']]} {title(last)}"] if last else []
    return ", and ".join(parts + _stuck_messages(comm)[:1]) or "made no call"


def _stuck_messages(comm: CommRecord) -> list[str]:
    return [
        f"{_VERBS[call['state']]} {title(call)}"
        for call in comm["calls"]
        if call["number"] is None and call["state"] in ("running", "failed")
    ]
