"""The project's speed goals. Those for training are checked against `commlib bench train`."""

import json
import math
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from commlib.bench.report import Table
from commlib.bench.workloads.training.candidates import OURS

Json = dict[str, Any]

# Over 10,000 steps, this is less than the smallest Python object in each.
_FLAT_KIB = 128


class Goal(NamedTuple):
    what: str
    #: None if a figure that it needs is missing.
    value: float | None
    limit: float

    @property
    def met(self) -> bool | None:
        return None if self.value is None else self.value <= self.limit

    def as_json(self) -> Json:
        return self._asdict() | {"met": self.met}


def run(
    command: Sequence[str],
    json_path: str | None,
    goals: Callable[[Json], Iterable[Goal]],
    env: Mapping[str, str] | None = None,
) -> int:
    """Run a `commlib bench train`, and print its goals. Missing one does not change the status."""
    if json_path == "-":  # Nothing else may be printed.
        return subprocess.call([*command, "--json=-"], env=env)
    with tempfile.TemporaryDirectory(prefix="commlib-goals-") as folder:
        path = Path(json_path or f"{folder}/figures.json").absolute()
        status = subprocess.call([*command, f"--json={path}"], env=env)
        if status == 0 and path.is_file():
            show(goals(json.loads(path.read_text())))
    return status


def show(goals: Iterable[Goal]) -> None:
    table(goals).show()


def table(goals: Iterable[Goal]) -> Table:
    rows = Table("goal", "measured", "at most", "", left=[0])
    for goal in goals:
        value = "-" if goal.value is None else f"{goal.value:,.2f}"
        result = {True: "met", False: "MISSED", None: "not measured"}[goal.met]
        rows.add_row(goal.what, value, f"{goal.limit:.3g}", result)
    return rows


def on_one_host(document: Json) -> Iterator[Goal]:
    # Only a series that was right, and finished, has an added time.
    valid = [each for each in document["series"] if each["added_seconds"]]
    ours = {each["name"]: each for each in valid if each["name"] in OURS}
    for name in OURS:
        share = ours.get(name, {}).get("ratio_to_peer")
        if document["plan"]["device"] == "cuda":
            yield Goal(f"{name}: step over DDP on NCCL's", share, 1.05)
        else:
            yield Goal(f"{name}: added time over DDP on Gloo's", share, 1 / 3)

    small = {
        each["name"]: statistics.median(rounds)
        for each in valid
        if (rounds := each["small_allreduce_rounds"])
    }
    share = ratio(small.get("DistributedOptimizer"), small.get("Horovod"))
    yield Goal("small hvd.allreduce: time over Horovod's", share, 0.2)

    for name in OURS:
        extra, soak = (ours.get(name, {}).get(key) for key in ("extra_bytes", "soak_bytes"))
        copies = ratio(extra, document["model"]["bytes"])
        yield Goal(f"{name}: extra copies of the gradients", copies, 1)
        what = f"{name}: KiB gained in {document['plan']['soak']:,} steps of a tiny model"
        yield Goal(what, (soak[-1] - soak[0]) / 1024 if soak else None, _FLAT_KIB)


def between_hosts(document: Json) -> Iterator[Goal]:
    timed = [each for each in document["series"] if each["rounds"]]
    added = {each["name"]: each["added_seconds"] for each in timed if not each["is_peer"]}
    for name in ("onebit()", "topk(0.01)"):
        share = ratio(added.get(name), added["uncompressed"])
        yield Goal(f"{name}: added time over uncompressed, %", share and 100 * share, 100 / 15)

    trained = [each for each in document["series"] if each["digits"]]
    plain = {e["optimizer"]: _accuracy(e) for e in trained if e["name"] == "uncompressed"}
    worst_first = sorted(trained, key=lambda each: (-_seconds(each), _accuracy(each)))
    best = {each["name"]: each for each in worst_first}.values()
    ours = [each for each in best if not each["is_peer"]]
    lost = max(100 * (plain[each["optimizer"]] - _accuracy(each)) for each in ours)
    yield Goal("the most points of accuracy that one of ours loses", lost, 2)

    own = min(map(_seconds, ours))
    peer = min((_seconds(each) for each in best if each["is_peer"]), default=None)
    share = None if own == peer == math.inf else ratio(own, peer)
    yield Goal(f"time to {document['plan']['accuracy']:.0%}: our best over PyTorch's", share, 1)


def _accuracy(series: Json) -> float:
    return statistics.fmean(curve["accuracies"][-1] for curve in series["digits"])


def _seconds(series: Json) -> float:
    return float(series["seconds_to_accuracy"] or math.inf)


def ratio(value: float | None, reference: float | None) -> float | None:
    return value / reference if value is not None and reference and reference > 0 else None
