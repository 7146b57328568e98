"""The tables, the JSON and the CSV of the links."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

from commlib.bench.report import Report, Table, format_number
from commlib.bench.workloads.links.diagnosis import LinkFigures, LinkResults

#: The bytes a second in a Gbit/s, the unit in which links are sold.
GIGABIT = 1e9 / 8

_MOST_COLUMNS = 12


def build_report(results: LinkResults) -> Report:
    rows = [{**dataclasses.asdict(x), "slow": results.reference.is_slow(x)} for x in results.links]
    document = {
        "passed": results.passed,
        "device": results.plan.device,
        "transport": results.plan.transport,
        "hosts": results.hosts,
        "usual": {"bandwidth": results.reference.bandwidth, "latency": results.reference.latency},
        "slow_hosts": results.diagnosis.hosts,
        "slow_links": [[link.source, link.target] for link in results.diagnosis.links],
        "links": rows,
    }
    notes = list(_conclusions(results))
    text = [*_tables(results), *notes]
    return Report(passed=results.passed, text=text, notes=notes, document=document, rows=rows)


def _tables(results: LinkResults) -> Iterator[str | Table]:
    if results.is_one_host:
        yield "All ranks are on one host, so the links are those between ranks."
    if len(results.hosts) > _MOST_COLUMNS:
        yield "The median link of each host, in Gbit/s and microseconds"
        yield _by_host(results)
    else:
        yield "Gbit/s from the row to the column"
        yield _matrix(results, "bandwidth", 1 / GIGABIT)
        yield "Microseconds for half a round trip"
        yield _matrix(results, "latency", 1e6)


def _conclusions(results: LinkResults) -> Iterator[str]:
    reference, diagnosis = results.reference, results.diagnosis
    yield f"A usual link: {_figures(reference.bandwidth, reference.latency)}."
    for host, ways in diagnosis.hosts.items():
        own = [x for x in results.links if host in (x.source, x.target) and reference.is_slow(x)]
        yield f"Slow host: {host}, in {' and '.join(ways)}: {_figures(*_medians(own))}."
    if len(diagnosis.links) == len(results.links):
        yield "Every link is slow."
    else:
        for link in diagnosis.links:
            yield f"Slow link: {_name(link)}: {_figures(link.bandwidth, link.latency)}."
    for link in results.links:
        if link.error:
            yield f"Failed link: {_name(link)}: {link.error}"
        if link.wrong:
            yield f"Faulty link: {_name(link)}: {link.wrong} elements arrived wrong."
    if results.passed and len(results.hosts) == 2 and not results.min_bandwidth:
        yield "The two directions are alike. To judge their speed, give --min-gbit."
    elif results.passed:
        yield "No link is slow."


def _matrix(results: LinkResults, figure: str, scale: float) -> Table:
    cells = {(x.source, x.target): format_number(getattr(x, figure), scale) for x in results.links}
    table = Table("", *results.hosts)
    for source in results.hosts:
        table.add_row(source, *(cells.get((source, target), "") for target in results.hosts))
    return table


def _by_host(results: LinkResults) -> Table:
    sent, received = defaultdict(list), defaultdict(list)
    for link in results.links:
        sent[link.source].append(link)
        received[link.target].append(link)
    table = Table("host", "sending", "receiving", "latency")
    for host in results.hosts:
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
