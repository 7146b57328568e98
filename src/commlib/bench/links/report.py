"""Presents a survey of links."""

import csv
import dataclasses
import io
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rich.table import Table

from commlib.bench.links.diagnosis import LinkFigures
from commlib.bench.links.survey import LinkResults
from commlib.bench.report import format_number, new_table, show

#: Of the JSON. Fields may be added without changing it.
VERSION = 1
#: The bytes a second in a Gbit/s, the unit in which links are sold.
GIGABIT = 1e9 / 8

_MOST_COLUMNS = 12


def print_tables(survey: LinkResults) -> None:
    if survey.is_one_host:
        print("All ranks are on one host, so the links are those between ranks.")
    if len(survey.hosts) > _MOST_COLUMNS:
        print("The median link of each host, in Gbit/s and microseconds")
        show(_by_host(survey))
    else:
        print("Gbit/s from the row to the column")
        show(_matrix(survey, "bandwidth", 1 / GIGABIT))
        print("Microseconds for half a round trip")
        show(_matrix(survey, "latency", 1e6))
    for line in findings(survey):
        print(line)


def findings(survey: LinkResults) -> Iterator[str]:
    reference, diagnosis = survey.reference, survey.diagnosis
    yield f"A usual link: {_figures(reference.bandwidth, reference.latency)}."
    for host, ways in diagnosis.hosts.items():
        own = [x for x in survey.links if host in (x.source, x.target) and reference.is_slow(x)]
        yield f"Slow host: {host}, in {' and '.join(ways)}: {_figures(*_medians(own))}."
    if len(diagnosis.links) == len(survey.links):
        yield "Every link is slow."
    else:
        for link in diagnosis.links:
            yield f"Slow link: {_name(link)}: {_figures(link.bandwidth, link.latency)}."
    for link in survey.links:
        if link.error:
            yield f"Failed link: {_name(link)}: {link.error}"
        if link.wrong:
            yield f"Faulty link: {_name(link)}: {link.wrong} elements arrived wrong."
    if survey.passed and len(survey.hosts) == 2 and not survey.criteria.least:
        yield "The two directions are alike. To judge their speed, give --min-gbit."
    elif survey.passed:
        yield "No link is slow."


def to_json(survey: LinkResults) -> str:
    document = {
        "version": VERSION,
        "passed": survey.passed,
        "device": survey.plan.device,
        "transport": survey.plan.transport,
        "hosts": survey.hosts,
        "usual": {"bandwidth": survey.reference.bandwidth, "latency": survey.reference.latency},
        "slow_hosts": survey.diagnosis.hosts,
        "slow_links": [[link.source, link.target] for link in survey.diagnosis.links],
        "links": _rows(survey),
    }
    return json.dumps(document, indent=2) + "\n"


def to_csv(survey: LinkResults) -> str:
    text, rows = io.StringIO(), _rows(survey)
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _rows(survey: LinkResults) -> list[dict[str, Any]]:
    return [{**dataclasses.asdict(x), "slow": survey.reference.is_slow(x)} for x in survey.links]


def _matrix(survey: LinkResults, figure: str, scale: float) -> Table:
    cells = {(x.source, x.target): format_number(getattr(x, figure), scale) for x in survey.links}
    table = new_table("", *survey.hosts)
    for source in survey.hosts:
        table.add_row(source, *(cells.get((source, target), "") for target in survey.hosts))
    return table


def _by_host(survey: LinkResults) -> Table:
    sent, received = defaultdict(list), defaultdict(list)
    for link in survey.links:
        sent[link.source].append(link)
        received[link.target].append(link)
    table = new_table("host", "sending", "receiving", "latency")
    for host in survey.hosts:
        (out, latency), (into, _) = _medians(sent[host]), _medians(received[host])
        rates = (format_number(rate, 1 / GIGABIT) for rate in (out, into))
        table.add_row(host, *rates, format_number(latency, 1e6))
    return table


def _medians(links: list[LinkFigures]) -> tuple[float | None, float | None]:
    def median(figures: Iterable[float | None]) -> float | None:
        known = list(filter(None, figures))
        return statistics.median(known) if known else None

    return median(link.bandwidth for link in links), median(link.latency for link in links)


def _name(link: LinkFigures) -> str:
    return f"{link.source} to {link.target}"


def _figures(bandwidth: float | None, latency: float | None) -> str:
    rate, delay = format_number(bandwidth, 1 / GIGABIT), format_number(latency, 1e6)
    return f"{rate} Gbit/s, {delay} microseconds"
