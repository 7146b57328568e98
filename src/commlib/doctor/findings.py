"""What the doctor concludes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Nothing needs doing: something optional is absent, say."""
    WARNING = "warning"
    """Jobs run, but may be slow, leave hardware unused or have a weak key."""
    ERROR = "error"
    """Something that is installed is broken."""


@dataclass(frozen=True)
class Finding:
    check: str
    """SECTION.SUBJECT. Scripts depend on these, as on the keys of `data`."""
    status: Status
    summary: str
    _: KW_ONLY
    details: Sequence[str] = ()
    fix: str | None = None
    data: Mapping[str, object] = field(default_factory=dict)


def healthy(findings: Iterable[Finding]) -> bool:
    return all(finding.status is not Status.ERROR for finding in findings)
